"""Ways to place the starting particles."""
