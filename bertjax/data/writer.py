"""Tokenizing passages into a corpus's files, and choosing the documents to hold out."""

import hashlib
import os
from array import array
from pathlib import Path
from typing import Any

import numpy as np

from bertjax.data.corpus import OFFSET, Split, token_type
from bertjax.data.documents import Passages, split_sentences
from bertjax.data.hashing import hash_of
from bertjax.errors import require
from bertjax.messages import log
from bertjax.tokenizer import Tokenizer

MAX_SENTENCE_TOKENS = 1024
HELD_OUT_SHARE = 0.05
MAX_HELD_OUT_TOKENS = 500_000
_CHUNK_CHARACTERS = 250_000
_CACHED_BYTES = 200_000_000


class WordCache(dict[str, bytes]):
    """Tokenizes each spelling once. WordPiece never looks across a space, so the ids are the same."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend = tokenizer.backend
        self._code = token_type(tokenizer).char
        # An added token can span a space. Then sentences stay whole, since no text holds a NUL.
        self._separator = "\0" if any(" " in each.content for each in tokenizer.added) else " "
        self._held = 0

    def __missing__(self, word: str) -> bytes:
        self._held += 150 + 4 * len(word)
        if self._held > _CACHED_BYTES:
            self.clear()
            self._held = 0
        self[word] = array(self._code, self._backend.encode(word).ids).tobytes()
        return self[word]

    def encode(self, sentences: list[str]) -> list[bytes]:
        return [b"".join(map(self.__getitem__, each.split(self._separator))) for each in sentences]


class CorpusWriter:
    """Appends documents to `tokens.bin` and `sentences.bin` in a local folder."""

    def __init__(self, folder: os.PathLike[str], tokenizer: Tokenizer) -> None:
        self._folder = Path(folder)
        self._tokenizer = tokenizer
        self._dtype = token_type(tokenizer)
        self._cache = WordCache(tokenizer)
        self._tokens = self._sentences = self._unknown = 0
        self._append("sentences.bin", np.zeros(1, OFFSET))

    def add(self, passages: Passages) -> np.ndarray:
        """Returns the sentence ranges of the documents that were added. Empty ones are dropped."""
        borders = array("q", [self._sentences])
        sentences: list[str] = []
        ends: list[int] = []
        size = 0
        for passage in passages:
            if passage is None:
                ends.append(len(sentences))
            else:
                sentences += split_sentences(passage)
                size += len(passage)
            if size + len(ends) > _CHUNK_CHARACTERS:
                borders.extend(self._write(sentences)[ends].tolist())
                sentences, ends, size = [], [], 0
        borders.extend(self._write(sentences)[[*ends, -1]].tolist())
        distinct = np.unique(borders)
        return np.stack([distinct[:-1], distinct[1:]], axis=1)

    def _write(self, sentences: list[str]) -> np.ndarray:
        """Returns the number in the corpus of each sentence, and of the next."""
        encoded = self._cache.encode(sentences)
        tokens = np.frombuffer(b"".join(encoded), self._dtype)
        lengths = np.fromiter(map(len, encoded), np.int64, len(encoded)) // self._dtype.itemsize
        # A sentence without tokens becomes none; text without full stops becomes several.
        pieces = -(-lengths // MAX_SENTENCE_TOKENS)
        piece_lengths = np.full(pieces.sum(), MAX_SENTENCE_TOKENS)
        piece_lengths[pieces.cumsum()[pieces > 0] - 1] = (lengths[pieces > 0] - 1) % MAX_SENTENCE_TOKENS + 1
        numbers = self._sentences + np.append(0, pieces.cumsum())
        self._append("tokens.bin", tokens)
        self._append("sentences.bin", (self._tokens + piece_lengths.cumsum()).astype(OFFSET))
        self._tokens += len(tokens)
        self._sentences += len(piece_lengths)
        self._unknown += int(np.count_nonzero(tokens == self._tokenizer.special_id("unk")))
        return numbers

    def _append(self, name: str, values: np.ndarray) -> None:
        with open(self._folder / name, "ab") as file:
            file.write(values.tobytes())

    def split(self, documents: np.ndarray) -> Split:
        tokens = np.memmap(self._folder / "tokens.bin", self._dtype, "r")
        return Split(tokens, np.memmap(self._folder / "sentences.bin", OFFSET, "r"), documents)

    def finish(self, train: np.ndarray, valid: np.ndarray) -> dict[str, Any]:
        """Writes the splits, and returns what the manifest says of the corpus."""
        self._append("train.bin", train.astype(OFFSET))
        self._append("valid.bin", valid.astype(OFFSET))
        files = sorted(self._folder.glob("*.bin"))
        digest = hashlib.sha256(self._tokenizer.fingerprint.encode())
        for each in files:
            with open(each, "rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return {
            "fingerprint": digest.hexdigest()[:16],
            "tokenizer": self._tokenizer.fingerprint,
            "bytes": {each.name: each.stat().st_size for each in files},
            "summary": {
                "documents": len(train),
                "sentences": int(np.diff(train).sum()),
                "tokens": int(self.split(train).lengths().sum()),
                "valid_documents": len(valid),
                "valid_tokens": int(self.split(valid).lengths().sum()),
                "vocab_size": len(self._tokenizer),
                "unknown_rate": self._unknown / self._tokens,
            },
        }


def hold_out(everything: Split) -> tuple[np.ndarray, np.ndarray]:
    """The documents to train on and those to hold out."""
    documents, lengths = everything.documents, everything.lengths()
    wanted = min(HELD_OUT_SHARE * lengths.sum(), MAX_HELD_OUT_TOKENS)
    shuffled = np.argsort(hash_of(0, np.arange(len(documents))))
    small, large = shuffled[lengths[shuffled] <= wanted], np.flatnonzero(lengths > wanted)
    chosen = small[lengths[small].cumsum() <= wanted]
    # A few scraps beside some books, such as a README, would give scores that mean nothing.
    if lengths[small].sum() < wanted / 4:
        if len(large) == 1:
            return _hold_out_ending(everything, large[0], int(wanted))
        chosen = large[lengths[large].argmin(0, keepdims=True)]
    if (share := lengths[chosen].sum() / lengths.sum()) > 0.2:
        log.warning(
            "one whole document is held out, and it is %.0f%% of the text. To train on all of it, "
            "give --valid, or make smaller documents with --documents block.",
            100 * share,
        )
    return np.delete(documents, chosen, axis=0), documents[np.sort(chosen)]


def _hold_out_ending(everything: Split, document: int, tokens: int) -> tuple[np.ndarray, np.ndarray]:
    first, end = everything.documents[document]
    require(end - first > 1, "the text is one sentence, which is too little to train on and hold out.")
    cut = np.clip(
        np.searchsorted(everything.sentences, everything.sentences[end] - tokens), first + 1, end - 1
    )
    log.info("The text is wholly or nearly one document, so its end is held out.")
    train = everything.documents.copy()
    train[document, 1] = cut
    return train, np.array([[cut, end]])
