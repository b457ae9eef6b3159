"""Text files: lines, CSV, LibSVM and vocabularies."""
