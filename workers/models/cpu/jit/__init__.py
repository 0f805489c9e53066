"""Compiles kernels written in Python to machine code, and runs them on a thread pool."""
