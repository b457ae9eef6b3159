"""Looking at data: the view of a dataset, statistics, and drawings."""

from .drawings import draw_batch, draw_plan

__all__ = ["draw_batch", "draw_plan"]
