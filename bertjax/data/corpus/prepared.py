"""A prepared corpus on disk, memory-mapped. docs/formats.md describes the files."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from etils.epath import Path
from filelock import FileLock
from jaxtyping import Int

from bertjax.errors import UsageError, require
from bertjax.messages import log
from bertjax.system.files import WORK, PathLike, as_path, cache_folder, is_local, new_folder, read_manifest
from bertjax.tokenization.tokenizer import Tokenizer

FORMAT_VERSION = 2
MANIFEST = "corpus.json"
OFFSET = np.dtype("<i8")


@dataclass(frozen=True)
class Split:
    """Some documents of a corpus."""

    tokens: Int[np.ndarray, " tokens"]
    sentences: Int[np.ndarray, " sentences+1"]
    """Where each sentence starts in `tokens`, and where the last one ends."""
    documents: Int[np.ndarray, "documents 2"]
    """Each document's first sentence, and the one after its last."""

    def lengths(self) -> Int[np.ndarray, " documents"]:
        return self.sentences[self.documents[:, 1]] - self.sentences[self.documents[:, 0]]

    def document(self, number: int) -> Int[np.ndarray, " tokens"]:
        start, end = self.sentences[self.documents[number]]
        return self.tokens[start:end]


def format_for(tokenizer: Tokenizer) -> int:
    """The lowest that holds it, so that earlier releases open what they can read."""
    return FORMAT_VERSION if tokenizer.pipeline else 1


def is_corpus(path: PathLike) -> bool:
    # A user's own text may be called corpus.json.
    return all((as_path(path) / name).exists() for name in (MANIFEST, "tokenizer_config.json"))


def read_corpus_manifest(path: PathLike) -> dict[str, Any]:
    if not is_corpus(path):
        require(
            not (as_path(path) / WORK).exists(), f"{path} is not finished. Run its prepare command again."
        )
        raise UsageError(f"{path} is not a prepared corpus: it has no {MANIFEST}, or no tokenizer.")
    return read_manifest(as_path(path) / MANIFEST, FORMAT_VERSION)


class Corpus:
    """What `prepare` makes: `train` and `valid` splits, their `tokenizer` and a `summary`.

    `path` is its folder.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path)
        self.manifest = read_corpus_manifest(path)
        self.fingerprint: str = self.manifest["fingerprint"]
        self.summary: dict[str, Any] = self.manifest["summary"]
        folder = self.path if is_local(self.path) else self._local_copy()
        self.tokenizer = Tokenizer.load(folder)
        require(
            self.tokenizer.fingerprint == self.manifest["tokenizer"],
            f"the tokenizer in {path} is not the one that made its tokens. Prepare the corpus again.",
        )
        tokens = self._map(folder / "tokens.bin", self.tokenizer.dtype)
        sentences = self._map(folder / "sentences.bin", OFFSET)
        self.train = Split(tokens, sentences, self._map(folder / "train.bin", OFFSET).reshape(-1, 2))
        self.valid = Split(tokens, sentences, self._map(folder / "valid.bin", OFFSET).reshape(-1, 2))

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __repr__(self) -> str:
        counts = "{documents:,} documents, {tokens:,} tokens".format_map(self.summary)
        return f"Corpus({os.fspath(self)!r}: {counts})"

    def _map(self, file: Path, dtype: np.dtype) -> np.ndarray:
        size = self.manifest["bytes"][file.name]
        require(
            file.exists() and file.stat().length == size,
            f"{file} is missing or cut short. Copy or prepare the corpus again.",
        )
        # A plain view: indexing a memmap object costs several times as much.
        return np.asarray(np.memmap(os.fspath(file), dtype, "r")) if size else np.empty(0, dtype)

    def _local_copy(self) -> Path:
        copy = cache_folder() / "corpora" / self.fingerprint
        # The processes of one machine share the copy.
        with FileLock(f"{copy}.lock"):
            if not is_corpus(copy):
                log.info("Copying %s to %s.", self.path, copy)
                copy.rmtree(missing_ok=True)
                with new_folder(copy, MANIFEST) as staging:
                    for path in self.path.iterdir():
                        if not path.is_dir():
                            path.copy(staging / path.name)
        return copy
