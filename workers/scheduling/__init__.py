"""Continuous batching over a paged KV cache: sequences, blocks and the scheduler."""
