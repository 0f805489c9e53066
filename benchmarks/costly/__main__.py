import argparse
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks import costly
from benchmarks.costly.cases import CASES, LONG, Send, generate
from benchmarks.costly.senders import is_sound
from benchmarks.costly.watch import Watch, Worst
from benchmarks.support import plugins
from benchmarks.support.server import Server, until

VOCABULARY = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIVEZ_SECONDS = 0.25
MEMORY_BYTES = 2**30  # as docs/operations.md states


def write_model(folder: str) -> str:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 1, "num_key_value_heads": 1}
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(VOCABULARY, num_hidden_layers=2, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(VOCABULARY).save_pretrained(folder)
    return folder


def run(server: Server, watch: Watch, sends: list[Send]) -> tuple[Worst, float, Counter[str]]:
    watch.start()
    began = time.monotonic()
    with ThreadPoolExecutor(len(sends)) as threads:
        outcomes = Counter(threads.map(lambda send: send(server), sends))
    seconds = time.monotonic() - began
    time.sleep(0.1)
    worst = watch.stop()
    until(server.is_idle)
    return worst, seconds, outcomes


def measure(server: Server, only: str) -> bool:
    """Print a row for each case. Returns whether all were within the limits."""
    watch, sound = Watch(server.grpc, server.http, server.process.pid), True
    run(server, watch, generate(regex="[a-z ]+", top_p=0.9))  # the first of each kind compiles tables
    step = run(server, watch, generate(prompt_token_ids=range(1000, 1000 + LONG)))[0].pause
    idle = psutil.Process(server.process.pid).memory_info().rss
    print(
        f"A step, with a chunk of an ordinary long prompt, takes up to {step:.2f} s. The gateway has {idle >> 20} MiB."
    )
    print(f"Limits: a pause of {1 + 2 * step:.2f} s, /livez in {LIVEZ_SECONDS} s, {MEMORY_BYTES >> 20} MiB more.\n")
    print(
        "| request | size | pause, s | /livez, s | more MiB | workers lost | took, s | outcome |\n" + "| --- " * 8 + "|"
    )
    for name, case in CASES.items():
        for scale in (1, 10) if only in name else ():
            worst, seconds, outcomes = run(server, watch, case(scale))
            figures = (
                (worst.pause, 1 + 2 * step, ".2f"),
                (worst.livez, LIVEZ_SECONDS, ".2f"),
                ((worst.memory - idle) >> 20, MEMORY_BYTES >> 20, "d"),
                (server.metric("tandem_workers_lost_total"), 0, ".0f"),
            )
            cells = [f"{value:{form}}{' OVER' * (value > limit)}" for value, limit, form in figures]
            told = "; ".join(f"{count} x {' '.join(outcome.split())[:100]}" for outcome, count in outcomes.items())
            print("", name, f"{scale}x", *cells, f"{seconds:.1f}", told, "", sep=" | ", flush=True)
            sound &= all(value <= limit for value, limit, _ in figures) and all(map(is_sound, outcomes))
    return sound


def main() -> None:
    parser = argparse.ArgumentParser(description=costly.__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help="with SmolLM2's tokenizer and a context of 8,192 tokens")
    parser.add_argument("--only", default="", help="the cases whose name holds this")
    arguments = parser.parse_args()
    flags = ("--max-context", 8192, "--kv-cache-tokens", 2**16, "--threads", 1, "--draft", "ngram", *plugins.FLAGS)
    with (
        tempfile.TemporaryDirectory() as folder,
        Server("--model", arguments.model or write_model(folder), *flags) as server,
    ):
        sound = measure(server, arguments.only)
    sys.exit(0 if sound else "\nSome figures are over their limits, or some requests had no sound outcome.")


if __name__ == "__main__":
    main()
