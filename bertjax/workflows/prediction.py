"""predict and embed: a model over a file of any length, in the order of its lines."""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, Any

import numpy as np

from bertjax import runtime
from bertjax.bert import Bert, load
from bertjax.files import PathLike, as_path, new_file
from bertjax.messages import log
from bertjax.settings import EmbedSettings
from bertjax.tasks.base import Prediction

_SECONDS_BETWEEN_REPORTS = 30


def predict(model: PathLike | Bert, data: Any, **settings: Any) -> Iterator[Prediction]:
    """One prediction for each input, as they are made. `settings` are the fields of `PredictSettings`."""
    return _with_progress(load(model).predictions(data, **settings))


def embed(model: PathLike | Bert, data: Any, *, out: PathLike, **settings: Any) -> dict[str, Any]:
    """Write the texts' vectors to a new .npy file. `settings` are the fields of `EmbedSettings`.

    With `pooling="tokens"` it holds every token's, and a .tokens.jsonl file beside it says whose they are.
    """
    chosen, path = EmbedSettings.given(settings), as_path(out)
    with ExitStack() as files:
        vectors = files.enter_context(new_file(path))
        index = (
            files.enter_context(new_file(path.with_suffix(".tokens.jsonl")))
            if chosen.pooling == "tokens"
            else None
        )
        bert = load(model)
        width, texts, rows, started = (
            bert.embedding(chosen).width(bert.config.width),
            0,
            0,
            time.perf_counter(),
        )
        _write_header(vectors, rows, width)
        for each in _with_progress(bert.embeddings(data, **settings)):
            vectors.write(each["vectors"].tobytes())
            if index:
                index.write(json.dumps({"first_row": rows, "tokens": each["tokens"]}).encode() + b"\n")
            texts, rows = texts + 1, rows + len(each["vectors"])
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
    for count, each in enumerate(predictions):
        if time.perf_counter() - reported > _SECONDS_BETWEEN_REPORTS and count:
            log.info(f"{count:,} done.")
            reported = time.perf_counter()
        yield each
