"""Targets exp(-V), each with its Gaussian expectations."""
