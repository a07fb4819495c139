"""The ``embtime`` command.

The modules that declare commands import only click, so that ``--help`` is instant. The libraries
load when a command's work starts.
"""

from embtime.cli._main import main

__all__ = ["main"]
