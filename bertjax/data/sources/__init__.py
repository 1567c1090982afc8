"""Finding files and datasets, and opening them."""
