"""The engine's step. `tandem.workers.engine:SpeculativeEngine` is the default of the `engine` setting."""

from tandem.workers.engine.engine import SpeculativeEngine

__all__ = ["SpeculativeEngine"]
