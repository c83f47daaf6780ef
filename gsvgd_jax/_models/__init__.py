"""Potentials from formulas, log densities and NumPyro models, and results in their own terms."""
