"""For the tests of a plugin."""

from tandem.testing.processor_check import ProcessorCheckFailed, Report, check_processor

__all__ = ["ProcessorCheckFailed", "Report", "check_processor"]
