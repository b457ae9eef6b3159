"""TFDS directories: RLDS windows, and JPEG decoding."""
