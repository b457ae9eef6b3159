"""Converters into TFRecord and MindRecord files."""
