"""Timed models of development from single-cell RNA counts of individual embryos."""

import lazy_loader

__version__ = "0.2.0"

# Subpackages load on first use, so that importing embtime does not import numba or matplotlib.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
