"""Directories that TensorFlow Datasets has built: their metadata, and TFRecord shards typed by it."""
