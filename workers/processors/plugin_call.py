"""Calls one class of plugin on copies of its rows, so that nothing which it does or keeps can reach the batch."""

from collections.abc import Sequence

from torch import Tensor

from tandem.workers.errors import ProcessorError, RequestError
from tandem.workers.processors.base import LogitsProcessor, Tokens
from tandem.workers.processors.faults import log_survived, to_request_error


def call_plugin(
    names: Sequence[str],
    instances: Sequence[LogitsProcessor],
    tokens: Sequence[Tokens],
    rows: Tensor,
    quiet: list[bool],
) -> dict[int, RequestError]:
    """Put the results in `rows`, [instances, vocab]. Returns the errors by index, whose rows stay as they were."""
    errors: dict[int, RequestError] = {}
    if _call_batch(names[0], instances, tokens, rows):
        return errors
    for index, (name, instance, row) in enumerate(zip(names, instances, rows, strict=True)):
        try:
            returned = instance(tokens[index], row.clone())
            if problem := _describe_invalid(returned, row.shape):
                errors[index] = ProcessorError(f"processor {name!r} returned {problem}")
            else:
                row.copy_(returned.detach())
        except BaseException as error:  # sys.exit() too
            errors[index] = to_request_error(name, error, quiet=quiet[index])
    return errors


def has_batch(cls: type) -> bool:
    """Whether the class has its own `batch`, and no later subclass has overridden `__call__`."""
    owner = next(base for base in cls.__mro__ if "batch" in vars(base) or "__call__" in vars(base))
    return "batch" in vars(owner) and owner is not LogitsProcessor


def _call_batch(name: str, instances: Sequence[LogitsProcessor], tokens: Sequence[Tokens], rows: Tensor) -> bool:
    """False if the class has no `batch`, or if that fails."""
    cls = type(instances[0])
    if not (all(each.pure for each in instances) and has_batch(cls)):
        return False
    try:
        returned = cls.batch(list(instances), list(tokens), rows.clone())
        if not _describe_invalid(returned, rows.shape):
            rows.copy_(returned.detach())
            return True
    except BaseException as error:
        log_survived(name, "on a batch", error)
    return False


def _describe_invalid(returned: object, shape: tuple[int, ...]) -> str | None:
    if not isinstance(returned, Tensor):
        return f"{type(returned).__name__}, not the logits as a torch.Tensor"
    if returned.shape != shape:
        return f"logits of shape {list(returned.shape)}, not {list(shape)}"
    return None if returned.is_floating_point() else f"{returned.dtype}, not floating-point logits"
