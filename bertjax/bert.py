"""A model that is ready to use: a network and its tokenizer."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from bertjax import hf, runs, runtime
from bertjax.config import ModelConfig, RowConfig, TaskConfig
from bertjax.embedder import Embedder, read_embedder, write_embedder
from bertjax.errors import UsageError, require
from bertjax.files import PathLike, as_path
from bertjax.inference import Filler, Predictor
from bertjax.messages import log
from bertjax.model.heads import Network
from bertjax.settings import EmbedSettings, InferenceSettings, PredictSettings
from bertjax.tasks.base import Prediction, TextTask
from bertjax.tasks.catalog import require_used, task_for
from bertjax.tasks.embedding import Embedding
from bertjax.tokenizer import Tokenizer
from bertjax.weights import weights_of, with_weights

Guess = dict[str, Any]
_PLAIN = Embedder()
_FILE_NAME = re.compile(r"\.\w+$|\*|^\w+://|^tfds:|^~/")


@dataclass(repr=False, eq=False)
class Bert:
    network: Network
    tokenizer: Tokenizer
    task: TaskConfig | None = None
    """What it was fine-tuned to do."""
    seq_len: int = RowConfig.seq_len
    """The row length at which it is scored unless told otherwise."""
    trained_len: int | None = None
    """The most tokens that it has seen at once, if known. Later positions hold only initial values."""
    summary: dict[str, Any] = field(default_factory=dict)
    """From `pretrain` or `finetune`: its step, its held-out scores and the run's speed."""
    embedder: Embedder | None = None
    """A sentence-transformers model's own way to a text's vector."""
    _predictors: dict[Any, Predictor] = field(default_factory=dict, init=False)
    _fillers: dict[Network, Filler] = field(default_factory=dict, init=False)

    @property
    def config(self) -> ModelConfig:
        return self.network.encoder.config

    @property
    def longest(self) -> int:
        """The most tokens that it can make sense of."""
        return self.trained_len or self.config.max_positions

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
        self._warn_if_untrained(len(ids))

        if self.network not in self._fillers:
            self._fillers[self.network] = Filler(self.network)
        scores = self._fillers[self.network].probabilities(ids, masks)[:, : len(tokenizer)]
        likeliest = np.argpartition(-scores, min(top_k, len(tokenizer)) - 1)[:, :top_k]
        guesses = [
            [
                {
                    "token_str": tokenizer.vocabulary[token],
                    "token": token,
                    "score": float(row[token]),
                    "sequence": tokenizer.decode([*ids[1:mask], token, *ids[mask + 1 : -1]]),
                }
                for token in tokens[np.argsort(-row[tokens])].tolist()
            ]
            for mask, row, tokens in zip(masks, scores, likeliest, strict=True)
        ]
        return guesses if len(guesses) > 1 else guesses[0]

    def predict(self, data: Any, **settings: Any) -> list[Prediction]:
        """One dict for each input. `settings` are the fields of `PredictSettings`.

        `data` is a list of texts, pairs or dicts, a data frame, a Hugging Face dataset or a file.
        """
        return list(self.predictions(data, **settings))

    def predictions(self, data: Any, **settings: Any) -> Iterator[Prediction]:
        """The same, as they are made."""
        chosen = PredictSettings.given(settings)
        if self.task is None:
            raise UsageError(
                "this model has not been fine-tuned, so it has nothing to predict. Use finetune first."
            )
        require_used(self.task, chosen, "label_column")
        changes = {
            "max_len": chosen.max_len or self.task.max_len,
            "abstains": chosen.abstain or self.task.abstains,
        }
        task = replace(task_for(self.task, self.tokenizer, **changes), all_scores=chosen.all_scores)
        return self._run(task, data, chosen)

    def embed(self, data: Any, **settings: Any) -> np.ndarray | list[np.ndarray]:
        """[texts, width] or, with `pooling="tokens"`, a [tokens, width] array for each text.

        `data` is as for `predict`. `settings` are the fields of `EmbedSettings`.
        """
        task = self.embedding(EmbedSettings.given(settings))
        vectors = [each["vectors"].copy() for each in self.embeddings(data, **settings)]
        empty = np.empty((0, task.width(self.config.width)), np.float32)
        return vectors if task.every_token else np.concatenate([empty, *vectors])

    def embeddings(self, data: Any, **settings: Any) -> Iterator[Prediction]:
        """Each text's `vectors` as they are made, and its `tokens` if each has one."""
        chosen = EmbedSettings.given(settings)
        task = self.embedding(chosen)
        self._warn_if_untrained(task.config.max_len if chosen.max_len else 0)
        return self._run(task, data, chosen)

    def embedding(self, chosen: EmbedSettings) -> Embedding:
        """The model's own way to embed, but for what the settings state."""
        own = _PLAIN if chosen.plain else self.embedder or _PLAIN
        own.require_sound()
        layers, tokens = self.config.layer_numbers(chosen.layers), chosen.pooling == "tokens"
        length = chosen.max_len or min(own.max_len or self.longest, self.config.max_positions)
        return Embedding(
            TaskConfig("classify", length),
            self.tokenizer,
            own,
            (chosen.pooling,) if chosen.pooling else own.poolings,
            layers,
            own.normalize and not tokens if chosen.normalize is None else chosen.normalize,
            own.prompt(chosen.prompt),
            projects=layers == (self.config.layers,) and not tokens,
        )

    def _warn_if_untrained(self, length: int) -> None:
        if self.longest < length <= self.config.max_positions:
            log.warning(
                "this model has learnt only %d positions, and %d are asked for.", self.longest, length
            )

    def _run(
        self, task: TextTask, data: Any, chosen: PredictSettings | EmbedSettings
    ) -> Iterator[Prediction]:
        if isinstance(data, str) and not (os.path.exists(data) or _FILE_NAME.search(data)):
            raise UsageError(f"there is no file {data!r:.60}. In Python, give even one text in a list.")
        return self.predictor(task, chosen).predict(task.read(data, chosen))

    def predictor(self, task: TextTask, chosen: InferenceSettings) -> Predictor:
        """The same one each time, so that nothing is compiled twice."""
        kind = self.network, task, chosen.precision, chosen.batch_size
        if kind not in self._predictors:
            self._predictors[kind] = Predictor(*kind)
        return self._predictors[kind]

    def export_hf(self, out: PathLike) -> None:
        """Write a new folder that transformers loads: safetensors, config and tokenizer."""
        own = self.embedder
        modules = partial(write_embedder, own, self.config.width, self.longest) if own else None
        hf.export(self.network, self.tokenizer, self.task, self.longest, as_path(out), modules)


def load(model: PathLike | Bert) -> Bert:
    """From a run folder, a Hugging Face folder or a Hub name."""
    runtime.set_up()
    if isinstance(model, Bert):
        return model
    if runs.is_run(as_path(model)):
        return Bert(*runs.load_run(as_path(model)))
    name, folder = os.fspath(model), hf.download(model)
    network, tokenizer, task, trained_len = hf.load(name, folder)
    network = with_weights(network, jax.device_put(weights_of(network)))
    seq_len = min(RowConfig.seq_len, network.encoder.config.max_positions)
    return Bert(network, tokenizer, task, seq_len, trained_len, embedder=read_embedder(name, folder))
