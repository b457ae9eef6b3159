"""MindSpore's sharded record format."""
