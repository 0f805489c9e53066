"""Costly requests beside an ordinary stream: whether any of them harms it, the probes, the gateway or a worker.

    python -m benchmarks.costly [--model ID_OR_DIR] [--only WORD]

The default model has two random layers and SmolLM2's vocabulary, so a step is short and hides nothing. Each case runs
at its size and at ten times that. The exit status is 1 if any figure is over its limit.
"""
