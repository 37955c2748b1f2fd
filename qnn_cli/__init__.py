"""The `qnn-runner` command. This is the only package that prints."""

from qnn_cli.app import main

__all__ = ["main"]
