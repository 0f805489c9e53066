"""How the engine runs its target: it launches a pass, and waits for the result later."""

from collections.abc import Callable
from typing import Protocol, cast, runtime_checkable

from tandem.workers.models.base import WHOLE, Batch, FusedModel, Model, ModelOutput

Wait = Callable[[], ModelOutput]


@runtime_checkable
class Runner(Protocol):
    """Passes run in the order of their launch, so a pass never overwrites a block that a later one was given."""

    depth: int  # passes that are worth having in flight at once

    def launch(self, batch: Batch) -> Wait:
        """Start a pass. Its result is waited for at most once, and never after that of a later pass."""


class LocalRunner:
    """A model in this process. A CPU has done the pass when `launch` returns, and a GPU has queued it."""

    depth = 1

    def __init__(self, model: Model) -> None:
        self._model = model

    def launch(self, batch: Batch) -> Wait:
        if getattr(self._model, "part", WHOLE).aux_layers:
            output = cast(FusedModel, self._model).run(batch)
        else:
            output = ModelOutput(self._model.forward(batch))
        return lambda: output
