"""transformers' own `generate`, greedy and in this process, as a contender."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM

from tandem.cluster.cli.bench.timing import Prompt, Timing, summarize
from tandem.workers.checkpoint.hub import fetch
from tandem.workers.checkpoint.model_info import ModelInfo

DTYPES = ("bfloat16", "float16", "float32")
TRIAL_TOKENS = 7


class _Marker:
    """A streamer for `generate`, which shows it the prompt first."""

    def __init__(self, timing: Timing) -> None:
        self.timing = timing

    def put(self, ids: torch.Tensor) -> None:
        if self.timing.prompt_tokens:
            self.timing.mark(ids.numel())
        else:
            self.timing.prompt_tokens = ids.numel()

    def end(self) -> None:
        pass


class Transformers:
    """Takes whichever dtype decodes fastest here, by a short trial of each."""

    def __init__(self, model: str, max_tokens: int, threads: int | None = None) -> None:
        if threads:
            torch.set_num_threads(threads)
        self._folder, self._max_tokens = fetch(model), max_tokens
        self._tokenizer = ModelInfo.load(model).tokenizer
        self.trials = {dtype: self._try(dtype) for dtype in DTYPES}
        best = max(self.trials, key=self.trials.__getitem__)
        if best != DTYPES[-1]:
            self._load(best)
        self.name = f"transformers {best}"

    def __call__(self, prompt: Prompt) -> Timing:
        if isinstance(prompt.input, str):
            ids = self._tokenizer.encode(prompt.input)
        else:
            ids = self._tokenizer.apply_chat_template(prompt.input, add_generation_prompt=True, return_dict=False)
        return self._generate(prompt.task, ids, max_new_tokens=self._max_tokens)

    def _load(self, dtype: str) -> None:
        self._model: Any = None  # frees the last one first
        self._model = AutoModelForCausalLM.from_pretrained(self._folder, dtype=dtype, use_safetensors=True)
        self._model.to("cuda" if torch.cuda.is_available() else "cpu")

    def _try(self, dtype: str) -> float:
        self._load(dtype)
        timing = self._generate("trial", [1, 2], max_new_tokens=TRIAL_TOKENS, min_new_tokens=TRIAL_TOKENS)
        return 1 / (summarize([timing]).inter_token_median or float("inf"))

    def _generate(self, task: str, ids: list[int], **lengths: int) -> Timing:
        timing, batch = Timing(task), torch.tensor([ids], device=self._model.device)
        self._model.generate(
            batch, attention_mask=torch.ones_like(batch), do_sample=False, streamer=_Marker(timing), **lengths
        )
        return timing
