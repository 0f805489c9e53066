"""What `--quantize int8` loses against the stored weights, beside what llama.cpp's Q8_0 loses.

python -m benchmarks.quantization [--model ID_OR_DIR] [--prompts FILE.jsonl] [--count 12] [--tokens 100]

The unrounded model answers each prompt greedily. Each rounded model then reads the same tokens, and its distributions
over the answers are compared. Q8_0 is simulated in transformers, in float32: the embedding, the weights of every
linear layer and their inputs are rounded in blocks of 32 to 8 bits with a float16 scale, as llama.cpp does on CPU.
llama.cpp also rounds keys and values to float16, which is left out, in Q8_0's favour.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tandem.workers.checkpoint.hub import fetch
from tandem.workers.config import DEFAULT_MODEL, EngineConfig
from tandem.workers.models.base import BLOCK_SIZE, Batch, Model, Span
from tandem.workers.models.load import load_model
from tandem.workers.models.machine import usable_cores

PROMPTS = [
    "Explain how a bicycle's gears work.",
    "Write a Python function that merges two sorted lists.",
    "Translate into French: The train was late, so we walked home along the river.",
    "A shop sells pens at 3 for $2. What do 18 pens cost? Show your steps.",
    "Write the opening of a story about a lighthouse keeper.",
    "What are the main causes of inflation?",
]


def q8_0(values: torch.Tensor) -> torch.Tensor:
    blocks = values.float().unflatten(-1, (-1, 32))
    step = blocks.abs().amax(-1, keepdim=True).div_(127).clamp_min_(1e-30)
    return (blocks / step).round_().mul_(step.half()).flatten(-2)


def tables(model: Model, lengths: list[int]) -> list[range]:
    each = max(lengths) // BLOCK_SIZE + 1
    model.allocate(each * len(lengths))
    return [range(index * each, (index + 1) * each) for index in range(len(lengths))]


def answer(model: Model, prompts: list[list[int]], tokens: int, end: int) -> tuple[list[list[int]], torch.Tensor]:
    """The greedy answers, and the logits that chose each of their tokens, one answer after another."""
    blocks = tables(model, [len(prompt) + tokens for prompt in prompts])
    answers: list[list[int]] = [[] for _ in prompts]
    rows: list[list[torch.Tensor]] = [[] for _ in prompts]
    spans = {index: Span(prompt, 0, blocks[index], 1) for index, prompt in enumerate(prompts)}
    while spans:
        logits = model.forward(Batch.pack(list(spans.values())))
        for (index, span), row in zip(list(spans.items()), logits, strict=True):
            answers[index].append(token := int(row.argmax()))
            rows[index].append(row)
            spans[index] = Span([token], span.start + len(span.token_ids), span.blocks, 1)
            if token == end or len(answers[index]) == tokens:
                del spans[index]
    return answers, torch.stack([row for own in rows for row in own])


def read_in_tandem(model: Model, texts: list[list[int]], wanted: list[int]) -> torch.Tensor:
    blocks = tables(model, [len(text) for text in texts])
    return torch.cat(
        [model.forward(Batch.pack([Span(t, 0, b, w)])) for t, b, w in zip(texts, blocks, wanted, strict=True)]
    )


@torch.no_grad()
def read_in_q8_0(folder: Path, texts: list[list[int]], wanted: list[int]) -> torch.Tensor:
    torch.set_num_threads(usable_cores())
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for weight in model.parameters():
        if weight.dim() == 2:
            weight.data = q8_0(weight.data)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda _, inputs: q8_0(inputs[0]))
    return torch.cat([model(torch.tensor([t]), logits_to_keep=w).logits[0] for t, w in zip(texts, wanted, strict=True)])


def report(name: str, exact: torch.Tensor, rounded: torch.Tensor) -> None:
    p, q = exact.double().log_softmax(1), rounded.double().log_softmax(1)
    divergence, agreement = (p.exp() * (p - q)).sum(1), (p.argmax(1) == q.argmax(1)).double().mean()
    print(f"{name:18}{divergence.mean():10.5f}{divergence.quantile(0.99):10.5f}{agreement:10.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a chat model of the Llama family")
    parser.add_argument("--prompts", type=Path, help='lines of JSON, each with a "prompt"')
    parser.add_argument("--count", type=int, default=12, help="prompts to take from the file")
    parser.add_argument("--tokens", type=int, default=100, help="most tokens of an answer")
    options = parser.parse_args()
    questions = PROMPTS
    if options.prompts:
        questions = [json.loads(line)["prompt"] for line in options.prompts.read_text().splitlines()[: options.count]]
    tokenizer = AutoTokenizer.from_pretrained(folder := fetch(options.model))
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)

    stored, int8 = EngineConfig(device="cpu"), EngineConfig(device="cpu", quantize="int8")
    answers, exact = answer(load_model(options.model, stored), prompts, options.tokens, tokenizer.eos_token_id)
    texts, wanted = [p + a[:-1] for p, a in zip(prompts, answers, strict=True)], [len(a) for a in answers]
    print(f"{options.model}: {len(exact)} tokens of {len(answers)} answers")
    print(f"{'':18}{'mean KL':>10}{'p99 KL':>10}{'top-1':>10}")
    report("Tandem int8", exact, read_in_tandem(load_model(options.model, int8), texts, wanted))
    report("Q8_0, simulated", exact, read_in_q8_0(folder, texts, wanted))


if __name__ == "__main__":
    main()
