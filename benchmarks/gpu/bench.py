"""What every check is given: the plan, the device, and models and engines on it."""

import gc
import json
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import islice, product
from typing import Any, Self, TypeVar

import torch
import transformers
import triton
from tokenizers import Tokenizer
from transformers import PreTrainedConfig, PreTrainedTokenizerFast

import tandem
from benchmarks.gpu import probes
from benchmarks.gpu.parts import import_part
from benchmarks.gpu.plans import REAL, TOY, Plan
from benchmarks.gpu.results import Result
from benchmarks.gpu.runner import Part
from benchmarks.gpu.weights import RandomWeights
from tandem.testing.tiny_model import tiny_tokenizer
from tandem.workers.checkpoint.model_info import ModelInfo
from tandem.workers.config import NO_DRAFT, EngineConfig
from tandem.workers.engine import SpeculativeEngine
from tandem.workers.frontend.preprocessor import Preprocessor
from tandem.workers.models.base import Model
from tandem.workers.models.cuda.load import build, open_gpu
from tandem.workers.processors.registry import Registry

NEEDED_BYTES = 38 * 10**9

T = TypeVar("T")


@dataclass
class Bench:
    plan: Plan
    device: torch.device
    vllm_python: str | None = None
    _shared: tuple[Callable[..., Any], Any] | None = None

    @classmethod
    def open(cls, *, toy: bool, vllm_python: str | None = None) -> Self:
        bench = cls(TOY, torch.device("cpu"), vllm_python) if toy else cls(REAL, open_gpu(), vllm_python)
        if bench.on_gpu and (free := torch.cuda.mem_get_info(bench.device)[0]) < NEEDED_BYTES:
            warnings.warn(f"the GPU has {free / 1e9:.0f} GB free, so some checks will run out of memory", stacklevel=1)
        return bench

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def part(self, name: str) -> Part:
        module = import_part(name)
        if hasattr(module, "checks"):
            named = module.checks(self.plan)
        else:
            named = {each.__name__.replace("_", " "): each for each in module.CHECKS}
        return Part(self._machine(), {name: partial(self._run, each) for name, each in named.items()})

    def weights(self, config: PreTrainedConfig, form: str | None = None) -> RandomWeights:
        return RandomWeights.of(config, self.plan.dtype, self.device, form)

    def model(self, config: PreTrainedConfig, weights: RandomWeights | None = None, **options: Any) -> Model:
        """As a worker builds it. `options` are those of `build`."""
        self.collect()
        weights = weights or self.weights(config)
        return build(config, weights, self.plan.max_context, self.device, weights.dtype, **options)

    def engine(
        self, target: Model, draft: Model | None = None, plugins: dict[str, type] | None = None, **settings: Any
    ) -> SpeculativeEngine:
        """With a worker's default settings, but no n-grams, so that every proposal is the draft's."""
        plan, registry, engine = self.plan, Registry(), SpeculativeEngine()
        for name, plugin in (plugins or {}).items():
            registry.add(name, plugin, origin=__name__)
        config = EngineConfig(model="random", draft=NO_DRAFT, **plan.settings | settings)
        model_info = ModelInfo("random", tokenizer_of(target.vocab_size), target.vocab_size, plan.max_context, (0,))
        self.collect()
        engine.assemble(config, Preprocessor(model_info, registry, plan.max_context), target, draft, 0, as_gpu=True)
        return engine

    def shared(self, make: Callable[[Self], T]) -> T:
        """What `make` returns, kept for later checks until one of them asks for something else."""
        if not self._shared or self._shared[0] is not make:
            self.release()
            self._shared = make, make(self)
        return self._shared[1]

    def release(self) -> None:
        self._shared = None
        self.collect()

    def collect(self) -> None:
        """Give the GPU back the memory of models that are no longer used."""
        if self.on_gpu:
            gc.unfreeze()
            gc.collect()
            torch.cuda.empty_cache()

    @cached_property
    def bandwidth(self) -> float:
        """In bytes a second."""
        return probes.bandwidth(self.device, self.plan.copied_bytes)

    def _run(self, check: Callable[[Self], Iterator[Result]]) -> Iterator[Result]:
        with torch.no_grad():
            yield from check(self)

    def _machine(self) -> dict[str, Any]:
        machine: dict[str, Any] = {"device": "a CPU, in Triton's interpreter"}
        if self.on_gpu:
            gpu = torch.cuda.get_device_properties(self.device)
            machine = {"device": gpu.name, "memory_bytes": gpu.total_memory, "cuda": torch.version.cuda}
        return machine | {each.__name__: str(each.__version__) for each in (tandem, torch, triton, transformers)}


@cache
def tokenizer_of(vocab_size: int) -> PreTrainedTokenizerFast:
    """Every id has a text, so that detokenizing costs what it does for a real model. No added word has an x or a z."""
    settings = json.loads(tiny_tokenizer().backend_tokenizer.to_str())
    vocab = settings["model"]["vocab"]
    words = (word for letters in product("abcdefghijklmnop", repeat=5) if (word := "Ġ" + "".join(letters)) not in vocab)
    vocab |= {word: index for index, word in enumerate(islice(words, vocab_size - len(vocab)), len(vocab))}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(settings)), eos_token="<|end|>")
