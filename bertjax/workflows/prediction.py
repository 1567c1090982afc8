"""predict and embed: a model over a file of any length, in the order of its lines."""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass
from typing import IO, Any

import numpy as np

from bertjax.bert import Bert, load
from bertjax.config.keywords import Stated, takes
from bertjax.config.settings import EmbedSettings, PredictSettings
from bertjax.messages import log
from bertjax.system import runtime
from bertjax.system.files import PathLike, as_path, new_file
from bertjax.tasks.base import Prediction

_SECONDS_BETWEEN_REPORTS = 30


@dataclass(frozen=True)
class _Predict(PredictSettings):
    model: PathLike | Bert
    """A run folder, a Hugging Face folder, a Hub name, or a model that is loaded."""
    data: Any
    """A list of texts, pairs or dicts, a data frame, a Hugging Face dataset or a file."""


@takes(_Predict)
def predict(call: _Predict, stated: Stated) -> Iterator[Prediction]:
    """One prediction for each input, as they are made."""
    return _with_progress(load(call.model).predictions(call.data, **stated))


@dataclass(frozen=True)
class _Embed(EmbedSettings):
    model: PathLike | Bert
    """A run folder, a Hugging Face folder, a Hub name, or a model that is loaded."""
    data: Any
    """A list of texts or dicts, a data frame, a Hugging Face dataset or a file."""
    _: KW_ONLY
    out: PathLike
    """The .npy file to create."""


@takes(_Embed)
def embed(call: _Embed, stated: Stated) -> dict[str, Any]:
    """Write the texts' vectors to a file.

    With `pooling="tokens"` it holds every token's, and a .tokens.jsonl file beside it says whose they are.
    """
    settings, path = EmbedSettings(**stated), as_path(call.out)
    with ExitStack() as files:
        vectors = files.enter_context(new_file(path))
        index = (
            files.enter_context(new_file(path.with_suffix(".tokens.jsonl")))
            if settings.pooling == "tokens"
            else None
        )
        bert = load(call.model)
        width = bert.embedding_task(settings).width(bert.config.width)
        texts, rows, started = 0, 0, time.perf_counter()
        _write_header(vectors, rows, width)
        for embedded in _with_progress(bert.embeddings(call.data, **stated)):
            vectors.write(embedded["vectors"].tobytes())
            if index:
                index.write(json.dumps({"first_row": rows, "tokens": embedded["tokens"]}).encode() + b"\n")
            texts, rows = texts + 1, rows + len(embedded["vectors"])
        vectors.seek(0)
        _write_header(vectors, rows, width)
    return {"texts": texts, "width": width, "texts_per_second": texts / (time.perf_counter() - started)}


def _write_header(file: IO[bytes], rows: int, width: int) -> None:
    # NumPy pads it so that the number of rows can grow in place.
    header = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": (rows, width)}
    np.lib.format.write_array_header_1_0(file, header)


def _with_progress(predictions: Iterator[Prediction]) -> Iterator[Prediction]:
    log.info("Devices: %s.", runtime.hardware())
    reported = time.perf_counter()
    for count, prediction in enumerate(predictions):
        if time.perf_counter() - reported > _SECONDS_BETWEEN_REPORTS and count:
            log.info(f"{count:,} done.")
            reported = time.perf_counter()
        yield prediction
