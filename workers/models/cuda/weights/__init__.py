"""Weights on a GPU: their formats, how they are loaded, and the kernels that multiply by them."""
