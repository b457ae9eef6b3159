"""The plan: arithmetic from counts, seed, epoch and rank to the records of each step. It does no I/O."""
