"""From raw text to batches. NumPy only."""
