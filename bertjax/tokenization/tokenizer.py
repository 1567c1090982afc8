"""BERT's WordPiece tokenizer or any other, stored as the files that transformers reads."""

import hashlib
import json
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from etils.epath import Path
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from bertjax.batch import Inputs
from bertjax.config.documentation import documented
from bertjax.errors import require
from bertjax.messages import log
from bertjax.system.files import PathLike, write_json
from bertjax.tokenization.framing import Frame
from bertjax.tokenization.mecab import Mecab
from bertjax.tokenization.pipeline import Pipeline
from bertjax.tokenization.words import Joins, without_spaces, word_numbers

CONTINUATION = "##"
MAX_WORD_CHARACTERS = 100
WORD_CUTTER = pre_tokenizers.Sequence(
    [
        pre_tokenizers.BertPreTokenizer(),
        pre_tokenizers.Split(tokenizers.Regex(rf".{{1,{MAX_WORD_CHARACTERS}}}(?!\p{{M}})"), "isolated"),
    ]
)


class Specials(NamedTuple):
    pad: str = "[PAD]"
    unk: str = "[UNK]"
    cls: str = "[CLS]"
    sep: str = "[SEP]"
    mask: str = "[MASK]"


class AddedToken(NamedTuple):
    """A token that is matched before a text is cut into words, as from transformers' `add_tokens`."""

    content: str
    special: bool = False
    normalized: bool = True
    single_word: bool = False


class Located(NamedTuple):
    ids: list[int]
    offsets: np.ndarray
    """[tokens, 2]: each token's first character, and the one after its last."""
    words: list[Any]
    """The number of each token's word."""


@documented
@dataclass(frozen=True)
class Tokenizer:
    """Text to ids, as transformers gives them. Two tokenizers are equal if they make the same corpus.

    Get one from `Tokenizer.load`, a corpus or a model.
    """

    vocabulary: tuple[str, ...]
    """The tokens, in the order of their ids."""
    lowercase: bool = True
    """Whether text is lower-cased first."""
    strip_accents: bool = False
    """Whether accents and other marks are dropped."""
    split_cjk: bool = True
    """Whether each Chinese character is a word."""
    specials: Specials = Specials()  # noqa: RUF009
    """How the special tokens are spelt."""
    added: tuple[AddedToken, ...] = ()
    """Tokens that stay whole wherever they occur."""
    cut_long_words: bool = False
    """Whether a word that is too long is cut, and not [UNK]."""
    mecab: Mecab | None = None
    """Finds the words, in place of BERT's rules."""
    compose: bool = field(default=False, compare=False)
    """Whether a letter and its separate accent become one character (NFC), as they always do in a corpus."""
    split_specials: bool = field(default=False, compare=False)
    """Whether a special token that is written in a text is read as punctuation and letters."""
    type_ids: bool = field(default=True, compare=False)
    """Whether a pair's second text is marked as the second segment."""
    pipeline: Pipeline | None = None
    """A tokenizer of another kind than BERT's. It has its own rules for case, accents, words and frames."""

    def __len__(self) -> int:
        return len(self.vocabulary)

    def __repr__(self) -> str:
        kind = self.pipeline.kind if self.pipeline else "lower-cased" if self.lowercase else "cased"
        return f"Tokenizer({len(self):,} tokens, {kind})"

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: number for number, token in enumerate(self.vocabulary)}

    def special_id(self, role: str) -> int:
        """That of pad, unk, cls, sep or mask. If no text is unknown to it, unk's is -1."""
        token = getattr(self.specials, role)
        return self.ids[token] if token else -1

    @property
    def special_ids(self) -> list[int]:
        return [self.ids[token.content] for token in self._added_and_special if token.special]

    @cached_property
    def frame(self) -> Frame:
        """For BERT, `[CLS] A [SEP]` and `[CLS] A [SEP] B [SEP]`."""
        if self.pipeline:
            frame = self.pipeline.frame
            return frame._replace(marks_second=frame.marks_second and self.type_ids)
        cls, sep = (self.special_id("cls"),), (self.special_id("sep"),)
        return Frame(opening=cls, between=sep, closing=sep, marks_second=self.type_ids)

    @cached_property
    def joins(self) -> Joins:
        """Which tokens are parts of one word."""
        if self.pipeline:
            return self.pipeline.joins(self.vocabulary)
        return Joins.by_prefix(self.vocabulary, CONTINUATION)

    @property
    def dtype(self) -> np.dtype:
        """The smallest that holds its ids."""
        return np.dtype("<u2" if len(self) <= 2**16 else "<u4")

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers exactly when they are equal."""
        rules = self.lowercase, self.strip_accents, self.split_cjk, self.specials, self.added
        words = [self.pipeline.fingerprint] if self.pipeline else [self.cut_long_words, self.mecab]
        return hashlib.sha256(json.dumps([self.vocabulary, *rules, *words]).encode()).hexdigest()[:16]

    @cached_property
    def _for_models(self) -> "_Reader":
        if self.split_specials:
            return _Reader(self, [token for token in self.added if not token.special])
        return _Reader(self, self._added_and_special)

    @cached_property
    def for_corpora(self) -> "_Reader":
        """In a corpus, [SEP] and [MASK] are text: as tokens they would spoil the rows that hold them."""
        return _Reader(self, self.added)

    @property
    def _added_and_special(self) -> list[AddedToken]:
        return [
            *self.added,
            *(AddedToken(special, special=True, normalized=False) for special in self.specials if special),
        ]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, without the [CLS] and [SEP] that frame it."""
        require(not isinstance(texts, str), "encode takes a list of texts.")
        texts, backend = self._for_models.spaced(texts), self._for_models.backend
        if len(texts) < 4 and sum(map(len, texts)) < 1000:  # Waking the library's threads would take longer.
            return [backend.encode(text).ids for text in texts]
        return [encoding.ids for encoding in backend.encode_batch_fast(texts)]

    def encode_masked(self, text: str) -> list[int]:
        """The same for one text in which [MASK] stands for the mask token, however that is spelt."""
        mask = self.specials.mask
        reader = self._for_models
        if self.split_specials:
            reader = _Reader(self, [t for t in self._added_and_special if not t.special or t.content == mask])
        (spaced,) = reader.spaced([text.replace(Specials().mask, mask)])
        return reader.backend.encode(spaced).ids

    def inputs(self, texts: Iterable[str | Sequence[str]], max_len: int | None = None) -> Inputs:
        """Texts, or pairs of texts, as an encoder takes them: framed, one in each row, and padded.

        With `max_len`, the rows have that length, and a longer text is cut. Otherwise they fit the longest.
        """
        require(not isinstance(texts, str), "inputs takes a list of texts or of pairs.")
        rows = [(row,) if isinstance(row, str) else row for row in texts]
        require(rows, "inputs needs at least one text.")
        for number, row in enumerate(rows, 1):
            sound = (
                hasattr(row, "__len__") and len(row) in (1, 2) and all(isinstance(text, str) for text in row)
            )
            require(sound, f"row {number} is neither a text nor a pair of texts: {row!r:.60}.")
        require(max_len is None or max_len > self.frame.size(pair=True), f"max_len {max_len} leaves no room.")
        encoded = iter(self.encode([text for row in rows for text in row]))
        framed = [self.frame.within(max_len or sys.maxsize, *[next(encoded) for _ in row]) for row in rows]
        if cut := sum(row.cut for row in framed):
            log.warning(f"{cut:,} of {len(rows):,} texts were cut to {max_len} tokens.")

        length = max_len or max(len(row.token_ids) for row in framed)
        token_ids = np.full((len(rows), length), self.special_id("pad"), np.int32)
        type_ids, mask = np.zeros((2, len(rows), length), np.int32)
        for number, (ids, (first_segment, _), _) in enumerate(framed):
            token_ids[number, : len(ids)] = ids
            type_ids[number, first_segment : len(ids)] = mask[number, : len(ids)] = 1
        return Inputs.padded(token_ids, type_ids, mask)

    def locate(self, texts: Sequence[str]) -> list[Located]:
        """The ids of `encode`, with where each token is in its text."""
        return self._for_models.locate(texts)

    def decode(self, ids: Sequence[int]) -> str:
        """The tokens, joined into words."""
        return self._for_models.backend.decode([int(token_id) for token_id in ids], skip_special_tokens=False)

    def save(self, folder: Path, max_len: int | None = None) -> None:
        """As transformers' files. That library cuts texts at `max_len`."""
        settings = (
            self._save_pipeline(folder, self.pipeline) if self.pipeline else self._save_wordpiece(folder)
        )
        settings |= {f"{role}_token": token for role, token in self.specials._asdict().items() if token}
        segments = ["token_type_ids"] if self.type_ids else []
        settings["model_input_names"] = ["input_ids", *segments, "attention_mask"]
        settings["split_special_tokens"] = self.split_specials
        write_json(
            folder / "tokenizer_config.json", settings | ({"model_max_length": max_len} if max_len else {})
        )

    @staticmethod
    def _save_pipeline(folder: Path, pipeline: Pipeline) -> dict[str, Any]:
        (folder / "tokenizer.json").write_bytes(json.dumps(pipeline.description, ensure_ascii=False).encode())
        # Any other class would replace some of that file's rules with its own.
        return {"tokenizer_class": "PreTrainedTokenizerFast"}

    def _save_wordpiece(self, folder: Path) -> dict[str, Any]:
        (folder / "vocab.txt").write_bytes("".join(f"{token}\n" for token in self.vocabulary).encode())
        settings: dict[str, Any] = {"do_lower_case": self.lowercase}
        if self.mecab:  # No tokenizer.json can say what MeCab does.
            added = {self.ids[token.content]: token._asdict() for token in self.added}
            settings |= self.mecab.settings() | {"added_tokens_decoder": added}
        else:
            backend, (_, _, cls, sep, _) = _Reader(self, self._added_and_special).backend, self.specials
            backend.post_processor = processors.BertProcessing((sep, self.ids[sep]), (cls, self.ids[cls]))
            (folder / "tokenizer.json").write_bytes(backend.to_str().encode())
            own_rules = self.cut_long_words or self.compose
            settings |= {
                # BertTokenizer would replace the rules in tokenizer.json with its own.
                "tokenizer_class": "PreTrainedTokenizerFast" if own_rules else "BertTokenizer",
                "strip_accents": self.strip_accents,
                "tokenize_chinese_chars": self.split_cjk,
            }
        return settings

    @classmethod
    def load(cls, source: PathLike) -> "Tokenizer":
        """From a corpus, a run, a Hugging Face folder or Hub name, or a vocab.txt or tokenizer.json file."""
        from bertjax.tokenization.loading import read_tokenizer

        return read_tokenizer(source)


class _Reader:
    """A tokenizer's rules in the tokenizers library. The `whole` tokens are matched before all else."""

    def __init__(self, rules: Tokenizer, whole: Sequence[AddedToken]) -> None:
        self._mecab, self._lowercase = rules.mecab, rules.lowercase
        longest_first = sorted((token.content for token in whole), key=len, reverse=True)
        self._whole = re.compile(f"({'|'.join(map(re.escape, longest_first))})") if whole else None

        self._holds_spaces = rules.pipeline is not None
        if rules.pipeline:
            as_text = {token.content for token in rules._added_and_special} - set(longest_first)
            self.backend = rules.pipeline.backend(as_text)
        else:
            self.backend = _wordpiece(rules, whole)

    def spaced(self, texts: Sequence[str]) -> Sequence[str]:
        """The texts as `backend` takes them."""
        if self._mecab is None:
            return texts
        return [self._mecab.spaced(text, self._lowercase, self._whole) for text in texts]

    def locate(self, texts: Sequence[str]) -> list[Located]:
        if self._holds_spaces:
            return list(map(_located, texts, self.backend.encode_batch(texts)))
        mecab = self._mecab
        aligned = [mecab.aligned(text, self._lowercase, self._whole) for text in texts] if mecab else []
        located = [
            Located(encoding.ids, np.array(encoding.offsets, np.int32).reshape(-1, 2), encoding.word_ids)
            for encoding in self.backend.encode_batch([spaced for spaced, _ in aligned] or texts)
        ]
        for (_, offsets, _), (_, origins) in zip(located, aligned, strict=False):
            offsets[:] = origins[offsets - [0, 1], [0, 1]]
        return located


def _located(text: str, encoding: tokenizers.Encoding) -> Located:
    offsets = without_spaces(text, encoding.tokens, encoding.offsets)
    return Located(encoding.ids, np.array(offsets, np.int32).reshape(-1, 2), word_numbers(text, offsets))


def _wordpiece(rules: Tokenizer, whole: Sequence[AddedToken]) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(
        models.WordPiece(
            rules.ids, unk_token=rules.specials.unk, max_input_chars_per_word=MAX_WORD_CHARACTERS
        )
    )
    if rules.mecab:
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    else:
        bert = normalizers.BertNormalizer(
            lowercase=rules.lowercase, strip_accents=rules.strip_accents, handle_chinese_chars=rules.split_cjk
        )
        backend.normalizer = normalizers.Sequence([normalizers.NFC(), bert]) if rules.compose else bert
        backend.pre_tokenizer = WORD_CUTTER if rules.cut_long_words else pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    backend.add_tokens([tokenizers.AddedToken(**token._asdict()) for token in whole])
    return backend
