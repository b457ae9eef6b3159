"""All that lies below Python: compiling, the primitives that kernels share, memory maps and their guard."""
