"""The `torchrec-io` command. It never imports torch, and imports nothing heavy until a command runs."""

from .commands import main

__all__ = ["main"]
