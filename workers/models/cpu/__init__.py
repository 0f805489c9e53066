"""The CPU kernels, and the fused forward that is made of them."""
