"""ρ*, the Gaussian of least energy, found directly.

The flow reaches ρ* too, but it is a poor optimiser: its rates spread over many decades.
"""

from .api import fit as fit
from .result import Fit as Fit
