"""Threads for work on many files."""

from .._support.threads import Background, in_threads

__all__ = ["REQUESTS", "Background", "in_threads"]

REQUESTS = 8
"""How many requests a process has under way at a time."""
