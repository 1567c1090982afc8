"""Japanese words by MeCab, exactly as transformers' BertJapaneseTokenizer finds them."""

import os
import re
import unicodedata
from collections.abc import Iterator
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from bertjax.errors import UsageError, require

_DICTIONARIES = {  # What installs each.
    "unidic_lite": "pip install '.[ja]'",
    "ipadic": "pip install '.[ja]' ipadic",
    "unidic": "pip install '.[ja]' unidic && python -m unidic download",
}
# MeCab crashes on a very long text.
_STRETCH = re.compile(r".{1,8000}(?:\Z|[。\n])|.{1,8000}", re.DOTALL)
_normalized = partial(unicodedata.normalize, "NFKC")


class Mecab(NamedTuple):
    dictionary: str = "unidic_lite"
    characters: bool = False
    """Whether words are then cut into characters, and not into WordPieces."""

    def spaced(self, text: str, lowercase: bool, added: re.Pattern[str] | None) -> str:
        """The text as WordPiece should see it: normalised, with a space between words."""
        parts = added.split(text) if added else [text]
        parts[::2] = (
            self._spelled(" ".join(self._words(_normalized(part))), lowercase) for part in parts[::2]
        )
        return " ".join(parts)

    def aligned(self, text: str, lowercase: bool, added: re.Pattern[str] | None) -> tuple[str, np.ndarray]:
        """The same, and [characters, 2]: the characters of `text` that each of its own comes from."""
        spaced, origins, start = [], [], 0
        for number, part in enumerate(added.split(text) if added else [text]):
            normal, places = (part, _own_places(part)) if number % 2 else _normalized_with_places(part)
            cursor = 0
            for word in [part] if number % 2 else self._words(normal):
                cursor = normal.index(word, cursor)
                spelled = word if number % 2 else self._spelled(word, lowercase)
                own = places[cursor : cursor + len(word)]
                if len(spelled) != len(word):  # The lower case of İ is two characters.
                    sizes = (len(self._spelled(character, lowercase)) + self.characters for character in word)
                    own = [place for place, size in zip(own, sizes, strict=True) for _ in range(size)]
                spaced.append(spelled)
                origins += [(start + a, start + b) for a, b in (*own[: len(spelled)], own[-1])]
                cursor += len(word)
            start += len(part)
        return " ".join(spaced), np.array(origins, np.int32).reshape(-1, 2)

    def _words(self, normal: str) -> Iterator[str]:
        for stretch in _STRETCH.findall(normal.replace("\0", " ")):  # A NUL would end the text.
            yield from _tagger(self.dictionary).parse(stretch).split()

    def _spelled(self, words: str, lowercase: bool) -> str:
        words = words.lower() if lowercase else words
        return " ".join(words) if self.characters else words

    def settings(self) -> dict[str, Any]:
        """For tokenizer_config.json."""
        return {
            "tokenizer_class": "BertJapaneseTokenizer",
            "word_tokenizer_type": "mecab",
            "subword_tokenizer_type": "character" if self.characters else "wordpiece",
            "mecab_kwargs": {"mecab_dic": self.dictionary},
        }


def is_japanese(settings: dict[str, Any]) -> bool:
    # The first public models name their class only in config.json.
    return settings.get("tokenizer_class") == "BertJapaneseTokenizer" or "word_tokenizer_type" in settings


def mecab_of(model: object, settings: dict[str, Any]) -> Mecab | None:
    """From a BertJapaneseTokenizer's settings. None if it finds words as the English BERT does."""
    values = settings | (settings.get("mecab_kwargs") or {})
    mecab = values.get("word_tokenizer_type") == "mecab"
    readable: dict[str, tuple[Any, ...]] = {  # transformers' default comes first.
        "word_tokenizer_type": ("basic", "mecab"),
        "subword_tokenizer_type": ("wordpiece", "character") if mecab else ("wordpiece",),
        "mecab_dic": tuple(_DICTIONARIES),
        "mecab_option": (None, ""),
        "never_split": (None, []),
        **dict.fromkeys(["do_word_tokenize", "do_subword_tokenize", "normalize_text"], (True,)),
    }
    values = {name: values.get(name, known[0]) for name, known in readable.items()}
    for name, value in values.items():
        require(
            value in readable[name],
            f"the tokenizer of {model} has {name}={value!r}. bertjax reads only "
            f"{' or '.join(map(repr, readable[name]))}.",
        )
    return Mecab(values["mecab_dic"], values["subword_tokenizer_type"] == "character") if mecab else None


@cache
def _tagger(dictionary: str) -> Any:
    try:
        folder = import_module(dictionary).DICDIR
        return import_module("fugashi").GenericTagger(
            f'-Owakati -d "{folder}" -r "{os.path.join(folder, "mecabrc")}"'
        )
    except (ImportError, RuntimeError):
        raise UsageError(
            f"this tokenizer needs MeCab with {dictionary}. In bertjax's folder, run: "
            + _DICTIONARIES[dictionary]
        ) from None


def _own_places(text: str) -> list[tuple[int, int]]:
    return [(n, n + 1) for n in range(len(text))]


def _normalized_with_places(text: str) -> tuple[str, list[tuple[int, int]]]:
    """Characters that normalise together, such as ｶ and ﾞ, share one place."""
    if unicodedata.is_normalized("NFKC", text):
        return text, _own_places(text)
    pieces, places, start = [], [], 0
    for end in range(1, len(text) + 1):
        following = _normalized(text[end : end + 1])
        if following and unicodedata.combining(following[0]):
            continue
        piece = _normalized(text[start:end])
        if _normalized(piece + following) == piece + following:
            pieces.append(piece)
            places += [(start, end)] * len(piece)
            start = end
    return "".join(pieces), places
