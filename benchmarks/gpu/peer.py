"""How every engine is timed in the comparison. As a script it times vLLM, whose interpreter needs nothing of Tandem's.

python peer.py FOLDER DTYPE WORKLOAD OUTPUT
"""

import json
import random
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

Generate = Callable[[list[list[int]], int], int]  # from prompts and the tokens of each answer, to the tokens made


class Workload(NamedTuple):
    streams: Sequence[int]
    vocab_size: int
    prompt_tokens: int
    steps: int
    rounds: int


def rates(generate: Generate, workload: Workload) -> list[float]:
    """Tokens a second for each number of streams: from what answers that are `steps` longer add to the best time.

    Even the short answers outlast the batch's prompts, so all the added steps have every stream.
    """
    chance, steps = random.Random(0), workload.steps

    def seconds(streams: int, tokens: int) -> float:
        prompts = [chance.choices(range(workload.vocab_size), k=workload.prompt_tokens) for _ in range(streams)]
        start = time.perf_counter()
        if (made := generate(prompts, tokens)) != streams * tokens:
            raise RuntimeError(f"it made {made} tokens, and not {streams * tokens}")
        return time.perf_counter() - start

    def best(streams: int, tokens: int) -> float:
        return min(seconds(streams, tokens) for _ in range(workload.rounds))

    return [streams * steps / (best(streams, 2 * steps) - best(streams, steps)) for streams in workload.streams]


def time_vllm(folder: str, dtype: str, workload: Workload) -> dict[str, object]:
    import vllm

    llm = vllm.LLM(
        folder,
        dtype=dtype,
        load_format="dummy",
        skip_tokenizer_init=True,
        max_num_seqs=max(workload.streams),
        gpu_memory_utilization=0.85,  # the process that started this one keeps its CUDA context
    )

    def generate(prompts: list[list[int]], tokens: int) -> int:
        sampling = vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
        return sum(len(output.outputs[0].token_ids) for output in outputs)

    return {"version": vllm.__version__, "rates": rates(generate, workload)}


if __name__ == "__main__":
    folder, dtype, workload, output = sys.argv[1:]
    Path(output).write_text(json.dumps(time_vllm(folder, dtype, Workload(*json.loads(workload)))))
