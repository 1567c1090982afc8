"""A model's parameters and a step's arithmetic, from its shape alone."""

from dataclasses import replace
from functools import partial

from bertjax.config.schema import ModelConfig
from bertjax.model.families.catalog import family_of
from bertjax.model.network import abstract_network
from bertjax.system.cost import Work
from bertjax.weights import Role, weights_of


def encoder_parameters(model: ModelConfig) -> int:
    costs = family_of(model).costs(model)
    return model.layers * costs.layer_parameters + costs.other_parameters


def pretraining_parameters(model: ModelConfig) -> int:
    return encoder_parameters(model) + family_of(model).pretraining_head_parameters(model)


def training_flops(model: ModelConfig, length: int, predicted: int, last_layer: int, logits: int = 0) -> int:
    """Matrix-product FLOPs to train on one row, with the last layer at `last_layer` positions only."""
    layer = partial(family_of(model).layer_multiplications, model, length)
    words = predicted * model.table_width * (model.width + (logits or model.vocab_size))
    # Two FLOPs a multiply-add, and the backward pass costs twice the forward.
    return 6 * ((model.layers - 1) * layer(length) + layer(last_layer) + words)


def step_work(
    model: ModelConfig, rows: int, length: int, read: int, predicted: int = 0, candidates: int = 0
) -> Work:
    """Heads `read` some of a row's positions. At `predicted` ones they score all words, or `candidates`."""
    costs = family_of(model).costs(model)
    return Work(
        model,
        rows,
        length,
        parameters=encoder_parameters(model),
        stack_parameters=model.layers * costs.layer_parameters,
        layer_vectors=costs.layer_vectors,
        attention_maps=costs.attention_maps,
        row_logits=predicted * (candidates or model.vocab_size),
        row_flops=training_flops(model, length, predicted, read, candidates),
    )


def with_teacher(work: Work, teacher: ModelConfig, predicted: int) -> Work:
    """It runs only forwards, which is a third of training."""
    return replace(
        work,
        frozen_parameters=pretraining_parameters(teacher),
        row_logits=work.row_logits + predicted * teacher.vocab_size,
        row_flops=work.row_flops + training_flops(teacher, work.length, predicted, predicted) // 3,
    )


def muon_flops(model: ModelConfig) -> int:
    """Each of five iterations takes a hidden matrix's Gram matrix, squares it, and multiplies back."""
    weights, role = weights_of(abstract_network(replace(model, layers=1), [])), family_of(model).role
    shapes = [
        sorted(weight.shape) for name, weight in weights.items() if role(name, weight) is Role.HIDDEN_MATRIX
    ]
    return model.layers * 5 * sum(2 * short**2 * (2 * long + short) for short, long in shapes)
