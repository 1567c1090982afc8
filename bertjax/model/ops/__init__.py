"""Products, kernels and losses, as functions of arrays."""
