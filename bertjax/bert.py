"""A model that is ready to use: a network and its tokenizer."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from flax import nnx

from bertjax import hf, runs, runtime
from bertjax.batch import Inputs
from bertjax.config import ModelConfig, RowConfig
from bertjax.errors import require
from bertjax.files import PathLike, as_path
from bertjax.model.heads import Network
from bertjax.tokenizer import Tokenizer
from bertjax.weights import weights_of, with_weights

Guess = dict[str, Any]


@dataclass(repr=False, eq=False)
class Bert:
    network: Network
    tokenizer: Tokenizer
    seq_len: int = RowConfig.seq_len
    """The row length at which it is scored unless told otherwise."""
    summary: dict[str, Any] = field(default_factory=dict)
    """From `pretrain`: the final step, its held-out scores and the run's speed."""

    @property
    def config(self) -> ModelConfig:
        return self.network.encoder.config

    @property
    def parameters(self) -> int:
        """Heads included."""
        return sum(each.size for each in weights_of(self.network).values())

    def __repr__(self) -> str:
        shape = f"{self.config.layers} layers of width {self.config.width}, {self.config.activation}"
        return (
            f"Bert({shape}, {self.parameters:,} parameters, heads: {', '.join(self.network.heads) or 'none'})"
        )

    def fill_mask(self, text: str, top_k: int = 5) -> list[Guess] | list[list[Guess]]:
        """The likeliest tokens for [MASK], best first, in the form of transformers' fill-mask pipeline.

        Each has `token_str`, `token` (its id), `score` and `sequence`. Several masks give a list each.
        """
        require("mlm" in self.network.heads, "this model has no masked-word head. Pretrain it with --init.")
        require(isinstance(text, str), f"fill_mask takes one text, not a {type(text).__name__}.")
        require(isinstance(top_k, int) and top_k > 0, f"top_k must be at least 1, not {top_k!r}.")
        tokenizer = self.tokenizer
        first, *rest = tokenizer.encode(re.split(rf"\[MASK\]|{re.escape(tokenizer.specials.mask)}", text))
        require(rest, "the text has no [MASK] in it.")
        ids, masks = [tokenizer.special_id("cls"), *first], []
        for part in rest:
            masks.append(len(ids))
            ids += [tokenizer.special_id("mask"), *part]
        ids.append(tokenizer.special_id("sep"))
        limit = self.config.max_positions
        require(len(ids) <= limit, f"the text has {len(ids)} tokens, and the model takes {limit}.")

        # Lengths are rounded up so that few shapes are ever compiled.
        columns = np.arange(min(max(32, 2 ** (len(ids) - 1).bit_length()), limit))[None]
        inputs = Inputs.padded(np.resize(ids, columns.shape), mask=columns < len(ids))
        # A left-to-right model predicts a token from the column before it.
        scores = _probabilities(self.network, inputs, np.array([masks]) - self.config.causal)
        guesses = [
            [
                {
                    "token_str": tokenizer.vocabulary[token],
                    "token": token,
                    "score": float(row[token]),
                    "sequence": tokenizer.decode([*ids[1:mask], token, *ids[mask + 1 : -1]]),
                }
                for token in np.argsort(-row)[:top_k].tolist()
            ]
            for mask, row in zip(masks, np.asarray(scores)[0, :, : len(tokenizer)], strict=True)
        ]
        return guesses if len(guesses) > 1 else guesses[0]

    def export_hf(self, out: PathLike) -> None:
        """Write a new folder that transformers loads: safetensors, config and tokenizer."""
        hf.export(self.network, self.tokenizer, as_path(out))


@nnx.jit
def _probabilities(network: Network, inputs: Inputs, columns: jax.Array) -> jax.Array:
    return jax.nn.softmax(network(inputs, {"mlm": columns})["mlm"])


def load(model: PathLike | Bert) -> Bert:
    """From a run folder, a Hugging Face folder or a Hub name."""
    if isinstance(model, Bert):
        return model
    runtime.set_up()
    if runs.is_run(as_path(model)):
        return Bert(*runs.load_run(as_path(model)))
    network, tokenizer = hf.load(os.fspath(model))
    network = with_weights(network, jax.device_put(weights_of(network)))
    return Bert(network, tokenizer, min(RowConfig.seq_len, network.encoder.config.max_positions))
