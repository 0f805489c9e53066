"""Check the CUDA path and time it, on random weights of real shapes: no Ray, no network and no download.

    python -m benchmarks.gpu                   every part, on an idle GPU of 40 GB or more
    python -m benchmarks.gpu speed faults      only these parts
    python -m benchmarks.gpu --toy             on a CPU, with tiny models in Triton's interpreter

Exits with 1 if a check fails or cannot finish, and with 3 if all pass but an aim is missed. See docs/gpu.md.
"""
