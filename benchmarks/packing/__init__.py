"""Packing and chunking tokens into rows, against Grain, and mixing by tokens."""
