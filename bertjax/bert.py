"""A model that is ready to use: a network and its tokenizer."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from bertjax.batch import Inputs
from bertjax.config.documentation import documented
from bertjax.config.keywords import Stated, method_takes
from bertjax.config.schema import ModelConfig, RowConfig, TaskConfig
from bertjax.config.settings import EmbedSettings, InferenceSettings, PredictSettings, SearchSettings
from bertjax.data.finetuning.examples import Example
from bertjax.errors import UsageError, require
from bertjax.inference import Filler, Predictor
from bertjax.messages import log
from bertjax.model.embedder import PLAIN, Embedder
from bertjax.model.families.catalog import family_of
from bertjax.model.network import Network
from bertjax.storage import runs
from bertjax.storage.sentence_transformers import read_embedder, write_embedder
from bertjax.storage.transformers import reading, writing
from bertjax.system import runtime
from bertjax.system.files import PathLike, as_path
from bertjax.tasks.base import Prediction, TextTask
from bertjax.tasks.catalog import require_used, task_for
from bertjax.tasks.embedding import Embedding
from bertjax.tasks.search.embed import Embed
from bertjax.tasks.search.ranking import Row
from bertjax.tasks.search.rerank import Rerank
from bertjax.tokenization.tokenizer import Tokenizer
from bertjax.weights import weights_of

Guess = dict[str, Any]
_FILE_NAME = re.compile(r"\.\w+$|\*|^\w+://|^tfds:|^~/")


@dataclass(frozen=True)
class PredictCall(PredictSettings):
    data: Any
    """A list of texts, pairs or dicts, a data frame, a Hugging Face dataset or a file."""


@dataclass(frozen=True)
class EmbedCall(EmbedSettings):
    data: Any
    """A list of texts or dicts, a data frame, a Hugging Face dataset or a file."""


@dataclass(frozen=True, kw_only=True)
class RankSettings(InferenceSettings, SearchSettings):
    top_k: int | None = None
    """Return only that many. Default: all."""

    def _check(self) -> None:
        super()._check()
        self._within("top_k", 1)


@dataclass(frozen=True)
class RankCall(RankSettings):
    query: str
    """What is searched for."""
    passages: Any
    """A list of texts."""


@documented
@dataclass(repr=False, eq=False)
class Bert:
    """A model that is ready to use, as `load`, `pretrain` and `finetune` return it."""

    network: Network
    """Its encoder and its heads."""
    tokenizer: Tokenizer
    """The one that it was trained with."""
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

    def __post_init__(self) -> None:
        if self.tokenizer.type_ids and not family_of(self.config).reads_segments(self.config):
            self.tokenizer = replace(self.tokenizer, type_ids=False)

    @property
    def config(self) -> ModelConfig:
        """Its shape."""
        return self.network.encoder.config

    @property
    def longest(self) -> int:
        """The most tokens that it can make sense of."""
        return self.trained_len or self.config.max_positions

    @property
    def parameters(self) -> int:
        """Heads included."""
        return sum(weight.size for weight in weights_of(self.network).values())

    @property
    def gives_one_value(self) -> bool:
        """For a text or a pair, as a reranker does."""
        return bool(self.task and self.task.kind in ("regress", "rerank") and self.config.outputs == 1)

    def __repr__(self) -> str:
        family = "" if self.config.family == "bert" else f"{self.config.family}, "
        shape = f"{family}{self.config.layers} layers of width {self.config.width}, {self.config.activation}"
        return (
            f"Bert({shape}, {self.parameters:,} parameters, heads: {', '.join(self.network.heads) or 'none'})"
        )

    def inputs(self, texts: Iterable[str | Sequence[str]], max_len: int | None = None) -> Inputs:
        """Texts, or pairs of texts, as `network.encoder` takes them: framed, one in each row, and padded.

        With `max_len`, the rows have that length. Otherwise they fit the longest, up to the model's limit.
        """
        if max_len is not None:
            limit = self.config.max_positions
            require(max_len <= limit, f"max_len {max_len} is more than the model's {limit} positions.")
            return self.tokenizer.inputs(texts, max_len)
        inputs = self.tokenizer.inputs(texts, self.longest)
        length = np.count_nonzero(np.any(inputs.sequence_ids, axis=0))
        return Inputs(*(np.ascontiguousarray(np.asarray(array)[:, :length]) for array in inputs))

    def fill_mask(self, text: str, top_k: int = 5) -> list[Guess] | list[list[Guess]]:
        """The `top_k` likeliest tokens for [MASK] in `text`, best first, as transformers gives them.

        [MASK] stands for the model's own mask token, however that is spelt.
        Each has `token_str`, `token` (its id), `score` and `sequence`. Several masks give a list each.
        """
        require("mlm" in self.network.heads, "this model has no masked-word head. Pretrain it with --init.")
        require(isinstance(text, str), f"fill_mask takes one text, not a {type(text).__name__}.")
        require(isinstance(top_k, int) and top_k > 0, f"top_k must be at least 1, not {top_k!r}.")
        tokenizer = self.tokenizer
        words = tokenizer.encode_masked(text)
        places = [place for place, token in enumerate(words) if token == tokenizer.special_id("mask")]
        require(places, "the text has no [MASK] in it.")
        ids = list(tokenizer.frame.around(words).token_ids)
        masks = [len(tokenizer.frame.opening) + place for place in places]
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
                    "token_str": tokenizer.decode([token]),
                    "token": token,
                    "score": float(row[token]),
                    "sequence": tokenizer.decode([*words[:place], token, *words[place + 1 :]]),
                }
                for token in tokens[np.argsort(-row[tokens])].tolist()
            ]
            for place, row, tokens in zip(places, scores, likeliest, strict=True)
        ]
        return guesses if len(guesses) > 1 else guesses[0]

    @method_takes(PredictCall)
    def predict(self, call: PredictCall, stated: Stated) -> list[Prediction]:
        """One dict for each input."""
        return list(self.predictions(call.data, **stated))

    @method_takes(PredictCall)
    def predictions(self, call: PredictCall, stated: Stated) -> Iterator[Prediction]:
        """One dict for each input, as they are made."""
        settings = PredictSettings(**stated)
        if self.task is None:
            raise UsageError(
                "this model has not been fine-tuned, so it has nothing to predict. Use finetune first."
            )
        require(self.task.kind != "embed", "this model gives vectors. Use embed, or rank in Python.")
        require_used(self.task, settings, "label_column")
        changes = {
            "max_len": settings.max_len or self.task.max_len,
            "abstains": settings.abstain or self.task.abstains,
        }
        task = replace(task_for(self.task, self.tokenizer, **changes), all_scores=settings.all_scores)
        return self._run(task, call.data, settings)

    @method_takes(EmbedCall)
    def embed(self, call: EmbedCall, stated: Stated) -> Any:
        """An array of [texts, width] or, with `pooling="tokens"`, a list of [tokens, width] arrays."""
        task = self.embedding_task(EmbedSettings(**stated))
        vectors = [text["vectors"].copy() for text in self.embeddings(call.data, **stated)]
        empty = np.empty((0, task.width(self.config.width)), np.float32)
        return vectors if task.every_token else np.concatenate([empty, *vectors])

    @method_takes(EmbedCall)
    def embeddings(self, call: EmbedCall, stated: Stated) -> Iterator[Prediction]:
        """Each text's `vectors` as they are made, and its `tokens` if each has one."""
        settings = EmbedSettings(**stated)
        task = self.embedding_task(settings)
        self._warn_if_untrained(task.config.max_len if settings.max_len else 0)
        return self._run(task, call.data, settings)

    def embedding_task(self, settings: EmbedSettings) -> Embedding:
        """The model's own way to embed, but for what the settings state."""
        own = PLAIN if settings.plain else self.embedder or PLAIN
        own.require_sound()
        layers, tokens = self.config.layer_numbers(settings.layers), settings.pooling == "tokens"
        length = settings.max_len or min(own.max_len or self.longest, self.config.max_positions)
        single = self.task is not None and self.task.pair is False  # Then it reads the column that it knows.
        return Embedding(
            replace(self.task, max_len=length) if self.task and single else TaskConfig("classify", length),
            self.tokenizer,
            own,
            (settings.pooling,) if settings.pooling else own.poolings,
            layers,
            own.normalize and not tokens if settings.normalize is None else settings.normalize,
            own.prompt(settings.prompt),
            settings.dimensions,
            projects=layers == (self.config.layers,) and not tokens,
        )

    @method_takes(RankCall)
    def rank(self, call: RankCall, stated: Stated) -> list[Prediction]:
        """Each passage's `index`, `passage` and `score`, best first.

        A reranker reads each with the query. Any other model compares their vectors.
        """
        settings, query = RankSettings(**stated), call.query
        require(not isinstance(call.passages, str), "rank takes a list of passages, not one text.")
        passages = list(call.passages)
        require(all(isinstance(text, str) for text in (query, *passages)), "rank takes only texts.")
        if not passages:
            return []
        if self.gives_one_value:
            task = self.rerank_task(settings)
            found = list(
                self.predictor(task, settings).predict(Example("", (query, text)) for text in passages)
            )
            values, scores = ([pair[name] for pair in found] for name in ("value", "score"))
        else:
            values = scores = next(self.similarities([query], passages, settings)).tolist()
        order = sorted(range(len(passages)), key=lambda index: -values[index])[: settings.top_k]
        return [{"index": index, "passage": passages[index], "score": scores[index]} for index in order]

    def rerank_task(self, settings: InferenceSettings) -> Rerank:
        """The model as a reranker, at any length that the `settings` have."""
        require(self.gives_one_value, "a reranker gives one value for a pair, and this model does not.")
        assert self.task
        config = replace(self.task, name="rerank", max_len=settings.max_len or self.task.max_len, metric=None)
        require_used(config, settings)
        return Rerank(config, self.tokenizer)

    def search_task(self, settings: InferenceSettings) -> Embed:
        """The model as an embedder, with any prompts that the `settings` have."""
        own = self.embedding_task(EmbedSettings(max_len=settings.max_len))
        trained = self.task if self.task and self.task.kind == "embed" else TaskConfig("embed", self.longest)
        prompts = getattr(settings, "query_prompt", None), getattr(settings, "passage_prompt", None)
        config = replace(trained, max_len=own.config.max_len)
        return Embed(config, self.tokenizer, embedder=own.embedder.with_prompts(*prompts))

    def similarities(
        self, queries: Sequence[str], passages: Sequence[str], settings: InferenceSettings
    ) -> Iterator[Row]:
        """Of each of the `queries`' vectors to those of all the `passages`, as the `settings` make them."""
        task = self.search_task(settings)
        sides = (task.embedder.query_prompt, queries), (task.embedder.passage_prompt, passages)
        texts = (Example("", (prompt, text)) for prompt, side in sides for text in side)
        vectors = [found["vector"] for found in self.predictor(task, settings).predict(texts)]
        return task.similarities(vectors[: len(queries)], vectors[len(queries) :])

    def _warn_if_untrained(self, length: int) -> None:
        if self.longest < length <= self.config.max_positions:
            log.warning(
                "this model has learnt only %d positions, and %d are asked for.", self.longest, length
            )

    def _run(
        self, task: TextTask, data: Any, settings: PredictSettings | EmbedSettings
    ) -> Iterator[Prediction]:
        if isinstance(data, str) and not (os.path.exists(data) or _FILE_NAME.search(data)):
            raise UsageError(f"there is no file {data!r:.60}. In Python, give even one text in a list.")
        return self.predictor(task, settings).predict(task.read(data, settings))

    def predictor(self, task: TextTask, settings: InferenceSettings) -> Predictor:
        """The same one each time for a `task` and its `settings`, so that nothing is compiled twice."""
        kind = self.network, task, settings.precision, settings.batch_size
        if kind not in self._predictors:
            self._predictors[kind] = Predictor(*kind)
        return self._predictors[kind]

    def export_hf(self, out: PathLike) -> None:
        """Write a new folder, `out`, that transformers loads: safetensors, config and tokenizer."""
        own = self.embedder
        modules = partial(write_embedder, own, self.config.width, self.longest) if own else None
        task = None if self.task and self.task.kind == "embed" else self.task
        writing.export(self.network, self.tokenizer, task, self.longest, as_path(out), modules)


def load(model: PathLike | Bert) -> Bert:
    """The `model` in a run folder, a Hugging Face folder or a Hub name."""
    runtime.set_up()
    if isinstance(model, Bert):
        return model
    if runs.is_run(as_path(model)):
        return Bert(**runs.load_run(as_path(model)))
    name, folder = os.fspath(model), reading.download(model)
    network, tokenizer, task, trained_len = reading.load(name, folder)
    network = jax.device_put(network)
    seq_len = min(RowConfig.seq_len, network.encoder.config.max_positions)
    return Bert(network, tokenizer, task, seq_len, trained_len, embedder=read_embedder(name, folder))
