"""Models on an NVIDIA GPU: Triton kernels over a paged pool, replayed from CUDA graphs."""
