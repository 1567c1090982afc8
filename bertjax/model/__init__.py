"""The encoder and its heads, as Flax NNX modules."""
