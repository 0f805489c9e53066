"""Greedy answers through gRPC against those of transformers' `generate` in float32, token for token.

    python -m benchmarks.reference PROMPTS.jsonl [--model ID] [--draft ID] [--count 12] [--tokens 48]

Exits 1 on a difference that is not a tie between the top two logits.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import tandem
from benchmarks.support.server import Server
from tandem.cluster.cli.bench.prompts import load_prompts
from tandem.cluster.cli.bench.timing import Prompt
from tandem.workers.checkpoint.hub import fetch
from tandem.workers.checkpoint.model_info import ModelInfo
from tandem.workers.config import DEFAULT_DRAFT

TIE = 1e-4


def reference(model: str, prompts: list[Prompt], tokens: int) -> list[tuple[list[int], list[float]]]:
    """Each answer, with the gap between the top two logits at each of its tokens."""
    folder, answers = fetch(model), []
    tokenizer = ModelInfo.load(model).tokenizer
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for prompt in prompts:
        given = tokenizer.apply_chat_template(prompt.input, add_generation_prompt=True, return_tensors="pt")
        made = network.generate(
            **given, max_new_tokens=tokens, do_sample=False, return_dict_in_generate=True, output_logits=True
        )
        top = torch.cat(made.logits).topk(2).values
        answers.append((made.sequences[0, -len(top) :].tolist(), (top[:, 0] - top[:, 1]).tolist()))
    return answers


def judge(
    way: str, answers: list[tandem.Completion], expected: list[tuple[list[int], list[float]]], setting: tuple[bool, int]
) -> bool:
    """`setting` is whether there should have been proposals, and how many workers should have answered."""
    equal = ties = 0
    for answer, (tokens, gaps) in zip(answers, expected, strict=True):
        parted = next(
            (at for at, pair in enumerate(zip(answer.token_ids, tokens, strict=False)) if pair[0] != pair[1]), None
        )
        equal += answer.token_ids == tokens
        ties += parted is not None and gaps[parted] <= TIE
    drafted, workers = sum(answer.usage.drafted_tokens for answer in answers), {answer.worker_id for answer in answers}
    print(
        f"{way}: {equal} of {len(answers)} equal, {ties} tied; {drafted} proposals, {len(workers)} worker(s)",
        flush=True,
    )
    return equal + ties == len(answers) and (drafted > 0, len(workers)) == setting


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default=DEFAULT_DRAFT)
    parser.add_argument("--count", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=48)
    arguments = parser.parse_args()
    prompts = load_prompts(arguments.prompts)[: arguments.count]
    expected, passed = reference(arguments.model, prompts, arguments.tokens), True
    for way, draft, workers in (
        ("speculation off", "none", 1),
        ("draft model", arguments.draft, 1),
        ("n-grams", "ngram", 1),
        ("all at once", arguments.draft, 2),
    ):
        flags = ("--model", arguments.model, "--draft", draft, "--workers", workers, "--max-context", 2048)
        with Server(*flags) as server, tandem.Client(server.grpc) as client:
            server.ready_workers(workers)
            with ThreadPoolExecutor(len(prompts) if workers > 1 else 1) as pool:
                asked = [pool.submit(client.chat, p.input, max_tokens=arguments.tokens, temperature=0) for p in prompts]
            passed &= judge(way, [future.result() for future in asked], expected, (draft != "none", workers))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
