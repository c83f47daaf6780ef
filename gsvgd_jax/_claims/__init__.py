"""Each claim of the paper as an experiment with a computed verdict."""
