"""Models on an NVIDIA GPU: Triton kernels over a paged KV cache, replayed from CUDA graphs."""
