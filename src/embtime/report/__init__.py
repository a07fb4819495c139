"""One HTML file in which to explore an atlas and judge its fit."""

from embtime.report._page import write

__all__ = ["write"]
