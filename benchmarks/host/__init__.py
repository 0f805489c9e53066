"""What a step costs the host on a GPU worker: the real engine and models, on a stub device.

    python -m benchmarks.host [--against CHECKOUT]    # such as one of release 6d607c2

The target has the shapes of Llama 3.1 8B and the draft those of Llama 3.2 1B. Every request samples with top-p and a
frequency penalty, and has 256 tokens of prompt and 256 of output when timing starts. The draft is right 7 times in 10.

Python's time is measured. A launch is counted, and priced at 10 microseconds, or at 30 if it is Triton's. The device's
time is a model of an H100, so the share of the time that it is busy is an estimate.
"""
