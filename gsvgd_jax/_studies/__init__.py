"""Monte Carlo studies: sampling, batching, storage and summaries."""
