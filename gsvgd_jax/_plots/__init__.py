"""Figures. Each function returns a matplotlib object, and touches no global state."""
