"""For the tests of a plugin."""

from tandem.workers.processors.testing import ProcessorCheckFailed, Report, check_processor

__all__ = ["ProcessorCheckFailed", "Report", "check_processor"]
