"""Processors that were written for transformers or vLLM, run with no change to their code."""

import copy
import inspect
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from pydantic import BaseModel, TypeAdapter, create_model
from torch import Tensor

from tandem.workers.checkpoint.hf_types import PreTrainedTokenizerBase
from tandem.workers.processors.base import LogitsProcessor, Tokens

# Arguments of a transformers processor that the engine fills in, and that a client cannot set.
_FROM_TOKENIZER: dict[str, Callable[[Any], object]] = {
    "tokenizer": lambda tokenizer: tokenizer,
    "eos_token_id": lambda tokenizer: tokenizer.eos_token_id,
    "batch_size": lambda _: 1,
    "num_beams": lambda _: 1,
}
_FROM_FIRST_CALL: dict[str, Callable[[Tokens, Tensor], object]] = {
    "prompt_length_to_skip": lambda tokens, _: len(tokens.prompt),
    "input_ids_seq_length": lambda tokens, _: len(tokens.prompt),
    "begin_index": lambda tokens, _: len(tokens.prompt),
    "encoder_input_ids": lambda tokens, logits: torch.tensor([tokens.prompt], device=logits.device),
    "vocab_size": lambda _, logits: len(logits),
    "device": lambda _, logits: logits.device,
}


class _Transformers(LogitsProcessor):
    make: ClassVar[Callable[..., Any]]
    injected: ClassVar[frozenset[str]]  # the arguments that the engine fills in

    def __init__(self, tokenizer: PreTrainedTokenizerBase, params: BaseModel) -> None:
        super().__init__(tokenizer, params)
        self._arguments = {name: get(tokenizer) for name, get in _FROM_TOKENIZER.items() if name in self.injected}
        self._arguments |= dict(params)
        self.inner = None if self.injected & _FROM_FIRST_CALL.keys() else type(self).make(**self._arguments)

    def __call__(self, tokens: Tokens, logits: Tensor) -> Tensor:
        if self.inner is None:
            deferred = {name: get(tokens, logits) for name, get in _FROM_FIRST_CALL.items() if name in self.injected}
            self.inner = type(self).make(**deferred | self._arguments)
        scores = self.inner(torch.tensor([tokens.prompt + tokens.output], device=logits.device), logits[None])
        return scores.squeeze(0) if isinstance(scores, Tensor) else scores


class _Vllm(LogitsProcessor):
    make: ClassVar[Callable[..., Any]]

    def __init__(self, tokenizer: PreTrainedTokenizerBase, params: BaseModel) -> None:
        super().__init__(tokenizer, params)
        self.inner = type(self).make(tokenizer, params)
        # vLLM passes the prompt as well to a processor that takes three arguments.
        self._takes_prompt = len(inspect.signature(self.inner).parameters) == 3

    def __call__(self, tokens: Tokens, logits: Tensor) -> Tensor:
        prompt = [list(tokens.prompt)] if self._takes_prompt else []
        return self.inner(*prompt, list(tokens.output), logits)


def from_transformers(source: Any, /, *, pure: bool = False, **fixed: Any) -> type[LogitsProcessor]:
    """A Tandem processor that calls a transformers one with `(input_ids, scores)`, a batch of one.

    `source` is its class, a function that makes one, or an instance, which each choice gets a copy of.
    The arguments of the class or function become the parameters, except those in `fixed` and those that
    the engine knows, such as `tokenizer`. `pure` says that it keeps no state between calls.
    """
    if not (inspect.isclass(source) or inspect.isroutine(source)):
        if fixed:
            raise TypeError(f"an instance takes no arguments (got {', '.join(fixed)}): pass its class instead")
        shared = {id(tokenizer): tokenizer} if (tokenizer := getattr(source, "tokenizer", None)) is not None else {}
        members = {"make": lambda: copy.deepcopy(source, dict(shared)), "injected": frozenset(), "pure": pure}
        return _subclass(_Transformers, type(source), create_model("Params"), members)
    signature = inspect.signature(source)
    signature.bind_partial(**fixed)
    unbound = {
        name: argument
        for name, argument in signature.parameters.items()
        if name not in fixed and argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
    }
    injected = frozenset(unbound.keys() & {*_FROM_TOKENIZER, *_FROM_FIRST_CALL})
    hints = _hints(source.__init__ if inspect.isclass(source) else source)
    fields: dict[str, Any] = {
        name: (_json_type(hints.get(name, Any)), ... if argument.default is argument.empty else argument.default)
        for name, argument in unbound.items()
        if name not in injected
    }
    members = {"make": lambda **arguments: source(**arguments, **fixed), "injected": injected, "pure": pure}
    return _subclass(_Transformers, source, create_model("Params", **fields), members)


def from_vllm(plugin: Mapping[str, Any]) -> type[LogitsProcessor]:
    """A Tandem processor from `{"logits_processor_class": C, "parameters_model": M}`.

    `C(tokenizer, parameters)` is called with the output's token ids as a list, and the logits.
    """
    make, model = plugin.get("logits_processor_class"), plugin.get("parameters_model")
    if not (callable(make) and isinstance(model, type) and issubclass(model, BaseModel)):
        raise TypeError(
            'is a dict of the wrong shape: write {"logits_processor_class": a class, "parameters_model": a '
            "pydantic model}"
        )
    try:
        inspect.signature(make).bind(None, None)
    except TypeError:
        raise TypeError(
            "has a wrong signature for __init__: write `def __init__(self, tokenizer, parameters)`"
        ) from None
    return _subclass(_Vllm, make, model, {"make": make})


def _subclass(base: type, source: Any, params: type[BaseModel], members: dict[str, Any]) -> type[LogitsProcessor]:
    summary = " ".join(inspect.cleandoc(source.__doc__ or "").partition("\n\n")[0].split())
    return type(getattr(source, "__name__", base.__name__), (base,), {"Params": params, "__doc__": summary, **members})


def _hints(function: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(function, include_extras=True)
    except (NameError, TypeError):  # an annotation that only a type checker can resolve
        return {}


def _json_type(hint: Any) -> Any:
    """The part of a type that JSON can carry: `list[int] | Tensor` is `list[int]`."""
    members = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
    kept = tuple(filter(_is_json, members))
    return typing.Union[kept] if kept else Any  # noqa: UP007


def _is_json(hint: Any) -> bool:
    try:
        TypeAdapter(hint).json_schema()
    except Exception:  # pydantic has several errors for a type that it does not know
        return False
    return True
