"""Check the CUDA path and time it, on random weights: no Ray, no network and no download.

    python -m benchmarks.gpu           on a GPU
    python -m benchmarks.gpu --toy     the same steps on CPU, with tiny models in Triton's interpreter

Exits with 1 if a result is wrong, and with 3 if all are right but a speed target is missed.
"""
