"""Resuming, planning, thread scaling and feeding a GPU. These have no peers."""
