"""W₂² from a cloud to a Gaussian, and the engines that compute it."""
