"""The one sampler, and its CPU and CUDA kernels."""
