"""What scoring a prompt costs beside its prefill, in time and in memory. It fails if the ratio is over 1.3.

python -m benchmarks.scoring [--model ID] [--tokens 256] [--rounds 3]
"""

import argparse
import random
import sys
import time
import tracemalloc
from statistics import median

import tandem
from tandem.workers.config import DEFAULT_MODEL

MOST_RATIO = 1.3
MODES = {
    "prefill": {"max_tokens": 1},
    "scoring, as lm-eval asks": {"max_tokens": 1, "logprobs": 1, "prompt_logprobs": 1},
    "scoring, 20 alternatives": {"max_tokens": 0, "prompt_logprobs": 20},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    length, draws = arguments.tokens, random.Random(0)

    def fresh(count: int) -> list[int]:
        """A prompt that no cache holds."""
        return draws.choices(range(100, 10_000), k=count)

    def seconds(prompt: list[int], mode: str) -> float:
        started = time.perf_counter()
        llm.generate(prompt, temperature=0, **MODES[mode])
        return time.perf_counter() - started

    def peak_megabytes(count: int) -> float:
        tracemalloc.start()
        llm.generate(fresh(count), max_tokens=0, prompt_logprobs=1)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak / 1e6

    with tandem.LLM(arguments.model, draft="none", self_draft="off", kv_cache_tokens=2 * length) as llm:
        plain, asked, _ = MODES
        seconds(fresh(length), plain)  # so that no timed request is the first to need buffers of this size
        rounds = [{mode: seconds(fresh(length), mode) for mode in MODES} for _ in range(arguments.rounds)]
        ratios = {mode: median(times[mode] / times[plain] for times in rounds) for mode in MODES}
        print(f"{arguments.model}, {length} tokens, median of {arguments.rounds} rounds")
        for mode in MODES:
            print(f"{mode:34} {length / median(times[mode] for times in rounds):8.0f} tokens/s  {ratios[mode]:.3f} x")
        context = fresh(length)
        first, second = (seconds(context + fresh(4), asked) for _ in range(2))
        print(f"{'a second choice after one context':34} {second / first:.3f} of the first's time")
        sizes = ", ".join(f"{peak_megabytes(count):.0f} MB for {count} tokens" for count in (length, 2 * length))
        print(f"{'peak of Python and numpy on the host':34} {sizes}")
    if ratios[asked] > MOST_RATIO:
        sys.exit(f"scoring costs more than {MOST_RATIO} times the prefill")


if __name__ == "__main__":
    main()
