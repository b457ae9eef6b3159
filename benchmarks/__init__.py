"""Benchmarks against peers, each in an environment of its own. Run `make bench`."""
