"""The sup over time of W₂² between the particles and the mean field."""
