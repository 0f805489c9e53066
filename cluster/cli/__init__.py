"""The `tandem` command."""

from tandem.cluster.cli.commands import app, main

__all__ = ["app", "main"]
