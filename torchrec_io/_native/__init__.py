"""Compiled building blocks: the numba decorators and the primitives that kernels share."""
