"""ArrayRecord directories of TFDS: shuffled batches of tokens and of small images."""
