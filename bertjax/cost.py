"""Parameters, arithmetic and memory, from a model's shape alone."""

from bertjax.config import ModelConfig


def encoder_parameters(model: ModelConfig) -> int:
    width = model.width
    embeddings = (model.vocab_size + model.max_positions + model.type_vocab_size + 2) * width
    layer = 4 * width * (width + 1) + 2 * width * model.ffn_width + model.ffn_width + 5 * width
    return embeddings + model.layers * layer + model.pooler * width * (width + 1)


def training_flops(model: ModelConfig, length: int, predicted: int, last_layer: int) -> int:
    """Matrix-product FLOPs to train on one row, with the last layer at `last_layer` columns only."""

    def layer(queries: int) -> int:
        keys_and_values = 2 * length * model.width
        return model.width * (keys_and_values + 2 * queries * (model.width + model.ffn_width + length))

    head = predicted * model.width * (model.width + model.vocab_size)
    # Two FLOPs a multiply-add, and the backward pass costs twice the forward.
    return 6 * ((model.layers - 1) * layer(length) + layer(last_layer) + head)


def state_bytes(model: ModelConfig) -> int:
    """Weights, gradients and Adam's two moments."""
    return 16 * encoder_parameters(model)


def row_bytes(model: ModelConfig, length: int, predicted: int) -> int:
    """A generous estimate of what the backward pass keeps for one row."""
    layer = 10 * model.width + 3 * model.ffn_width + 3 * model.heads * length
    return 4 * (model.layers * length * layer + 3 * predicted * model.vocab_size)
