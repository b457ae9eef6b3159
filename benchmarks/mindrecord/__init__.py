"""MindRecord beside MindSpore."""
