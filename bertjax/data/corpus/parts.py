"""Chunks tokenized into files. They outlast a command that is stopped, so that the next goes on from them."""

import io
import json
import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bertjax.data.corpus.bundles import Bundle, Chunk, over_chunks
from bertjax.data.text.documents import Tally
from bertjax.data.text.sentences import sentences_after_spaces, split_sentences
from bertjax.messages import log
from bertjax.rounding import divide_up
from bertjax.tokenization.coverage import sample_of, unknown_in
from bertjax.tokenization.tokenizer import Tokenizer
from bertjax.tokenization.word_cache import WordCache

MAX_SENTENCE_TOKENS = 1024
_SAMPLED_PASSAGES = 16


class Part(NamedTuple):
    """Some sentences. A document may go on in the next part."""

    tokens: np.ndarray
    lengths: np.ndarray
    ends: np.ndarray
    """How many of the sentences come before each end of a document."""


class Parts:
    """`keys` name the bundles by all that decides their tokens, so no part is ever out of date."""

    def __init__(self, folder: os.PathLike[str], tokenizer: Tokenizer, keys: list[str]) -> None:
        self._folder, self._tokenizer, self._keys = Path(folder), tokenizer, keys

    def make(self, bundles: list[Bundle]) -> None:
        if any(self._file(bundle.number, 0).exists() for bundle in bundles):
            log.info("Going on from where the last command stopped.")
        missing = [bundle for bundle in bundles if not self._receipt(bundle.number).exists()]
        tally = Tally()
        for chunks in over_chunks(self._write, missing):
            for chunk in chunks:
                tally.add(vars(chunk.tally))
                if chunk.last:
                    receipt = json.dumps({"parts": chunk.number + 1} | vars(tally))
                    self._save(self._receipt(chunk.bundle), receipt)
                    tally = Tally()

    def read(self, bundles: list[Bundle], tally: Tally) -> Iterator[Part]:
        for bundle in bundles:
            receipt = json.loads(self._receipt(bundle.number).read_text())
            tally.add(receipt)
            for number in range(receipt["parts"]):
                with self._file(bundle.number, number).open("rb") as file:
                    yield Part(*(np.load(file, allow_pickle=False) for _ in Part._fields))

    def _file(self, bundle: int, number: int) -> Path:
        return self._folder / f"{self._keys[bundle]}-{number}.npy"

    def _receipt(self, bundle: int) -> Path:
        return self._folder / f"{self._keys[bundle]}.json"

    @cached_property
    def _encoder(self) -> WordCache:
        return WordCache(self._tokenizer)

    def _write(self, chunks: Iterable[Chunk]) -> list[Chunk]:
        """Returns them without their text."""
        done = []
        for chunk in chunks:
            if not (path := self._file(chunk.bundle, chunk.number)).exists():
                self._save(path, _tokenized(chunk.passages, self._encoder, self._tokenizer))
            texts = list(filter(None, chunk.passages))
            size, unknown = (
                sum(map(len, texts)),
                unknown_in(sample_of(texts, _SAMPLED_PASSAGES), self._tokenizer),
            )
            chunk.tally.characters.update(all=size, unknown=round(size * unknown.characters))
            done.append(chunk._replace(passages=[]))
        return done

    def _save(self, path: Path, content: str | Part) -> None:
        """It gets its name once it is whole, and on the disk."""
        with (draft := self._folder / f"draft-{os.getpid()}").open("wb") as file:
            if isinstance(content, str):
                file.write(content.encode())
            else:
                for field in content:
                    np.save(array := io.BytesIO(), field)  # Straight to a full disk, it hides the reason.
                    file.write(array.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def _tokenized(passages: list[str | None], encoder: WordCache, tokenizer: Tokenizer) -> Part:
    split = sentences_after_spaces if tokenizer.pipeline else split_sentences
    sentences: list[str] = []
    ends: list[int] = []
    for passage in passages:
        if passage is None:
            ends.append(len(sentences))
        else:
            sentences += split(passage)
    tokens, lengths = encoder.encode(sentences)
    # A sentence without tokens becomes none; text without full stops becomes several.
    pieces = divide_up(lengths, MAX_SENTENCE_TOKENS)
    piece_lengths = np.full(pieces.sum(), MAX_SENTENCE_TOKENS, np.int16)
    piece_lengths[pieces.cumsum()[pieces > 0] - 1] = (lengths[pieces > 0] - 1) % MAX_SENTENCE_TOKENS + 1
    return Part(tokens, piece_lengths, np.append(0, pieces.cumsum())[ends])
