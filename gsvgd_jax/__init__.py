"""Projected Gaussian SVGD in JAX: flows, Wasserstein errors and Monte Carlo studies.

The public names are listed in `__init__.pyi`. Each is imported on first use, so that the command
answers `--help` without JAX, and a program that only solves flows never loads xarray or ott.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
