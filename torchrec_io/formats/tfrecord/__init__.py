"""The TFRecord format: framing, Example decoding and encoding, schema inference and the writer."""
