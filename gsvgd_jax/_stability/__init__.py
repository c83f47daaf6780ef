"""The stability constants of the flow, and the bounds that are built from them."""
