"""A tokenizer of any kind, as its tokenizer.json describes it: byte-level BPE or Unigram, for example."""

import hashlib
import json
import re
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import tokenizers

from bertjax.errors import UsageError, require
from bertjax.tokenization.framing import Frame
from bertjax.tokenization.words import Joins

Json = dict[str, Any]
_UNREACHABLE = "\0\0"
"""Before a token, so that no text spells it."""
_UNICODE_FORMS = {"NFC", "NFD", "NFKC", "NFKD", "Lowercase"}
_WITHIN_WORDS = {*_UNICODE_FORMS, "Precompiled", "BertNormalizer", "StripAccents", "Nmt"}
"""Normalizers that never look across a space. The later ones may delete a character, or make it a space."""
_DROP_SPACES = "WhitespaceSplit", "Whitespace", "BertPreTokenizer"
_USUALLY_TRUE = "use_regex", "split"
_NO_EFFECT_ON_IDS = "trim_offsets", "str_rep"


class Pipeline:
    """Two are equal if they give the same ids, whichever version of the library wrote them."""

    def __init__(self, description: Json) -> None:
        self.description = description

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pipeline) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    @property
    def model(self) -> Json:
        return self.description["model"]

    @property
    def kind(self) -> str:
        return kind_of(self.model)

    def backend(self, as_text: Collection[str] = ()) -> tokenizers.Tokenizer:
        """It frames nothing. The added tokens in `as_text` are read as punctuation and letters."""
        model, added = self.model, self.description["added_tokens"]
        if as_text:
            # The library numbers added tokens by their order, so one beyond the model's must keep its place.
            added = [
                token | {"content": _UNREACHABLE + token["content"]} if token["content"] in as_text else token
                for token in added
                if token["content"] not in as_text or token["id"] >= len(model["vocab"])
            ]
        if as_text and self.kind == "Unigram":  # There they are also pieces, and the likeliest.
            pieces = [(_UNREACHABLE * (piece in as_text) + piece, score) for piece, score in model["vocab"]]
            model = model | {"vocab": pieces}
        return built(self.description | {"model": model, "added_tokens": added, "post_processor": None})

    @cached_property
    def frame(self) -> Frame:
        """Found by framing a text and a pair of one token each."""
        model = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}
        framer = built({"model": model, "post_processor": self.description.get("post_processor")})
        single, pair = framer.encode("a"), framer.encode("a", "a")
        places = [place for place, special in enumerate(pair.special_tokens_mask) if not special]
        fault = (
            "this tokenizer.json frames texts in a way that bertjax does not have: see its post_processor."
        )
        require(len(places) == 2 and pair.sequence_ids[places[1]] == 1, fault)
        first, second = places
        opening, between, closing = map(
            tuple, (pair.ids[:first], pair.ids[first + 1 : second], pair.ids[second + 1 :])
        )
        segments = [(kind, len(list(run))) for kind, run in groupby(pair.type_ids)]
        marks_second = segments == [(0, second), (1, len(pair) - second)]
        require(single.ids == [*opening, 0, *closing] and (marks_second or not any(pair.type_ids)), fault)
        return Frame(opening, between, closing, marks_second)

    def joins(self, tokens: Sequence[str]) -> Joins:
        if prefix := self.model.get("continuing_subword_prefix"):
            return Joins.by_prefix(tokens, prefix)
        if suffix := self.model.get("end_of_word_suffix"):
            return Joins(
                np.ones(len(tokens), bool), np.array([not token.endswith(suffix) for token in tokens])
            )
        if any(step["type"] == "ByteLevel" for step in self._steps("pre_tokenizer")):
            decoder = tokenizers.decoders.ByteLevel()
            return Joins.by_spelling([decoder.decode([token]) for token in tokens])
        if any(token.startswith("▁") for token in tokens):
            return Joins.by_spelling([token.replace("▁", " ") for token in tokens])
        return Joins(*np.zeros((2, len(tokens)), bool))

    @cached_property
    def cuts_at_spaces(self) -> bool:
        """Does a text give the same ids if it is first cut wherever a word is followed by a space?"""
        for token in self.description["added_tokens"]:
            if token["rstrip"] or re.search(r"\S\s", token["content"]):
                return False
        normalizers = {step["type"] for step in self._steps("normalizer")}
        first, *rest = self._steps("pre_tokenizer") or [{"type": None}]
        if any(step.get("prepend_scheme") == "first" for step in (first, *rest)):
            return False
        if first["type"] == "ByteLevel":
            return first.get("use_regex", True) and normalizers <= _UNICODE_FORMS
        splits = first["type"] in _DROP_SPACES or (first["type"] == "Metaspace" and first.get("split", True))
        return splits and normalizers <= _WITHIN_WORDS

    @cached_property
    def fingerprint(self) -> str:
        """Of all that decides a text's ids, except the tokens themselves."""
        rules = {name: value for name, value in self.model.items() if name not in ("type", "vocab", "merges")}
        merges = [
            merge if isinstance(merge, str) else " ".join(merge) for merge in self.model.get("merges", ())
        ]
        # Saving a score again may change its last digit.
        scores = [round(score * 1e4) for _, score in self.model["vocab"]] if self.kind == "Unigram" else []
        steps = [rules, *self._steps("normalizer"), *self._steps("pre_tokenizer")]
        content = [self.kind, merges, scores, [_essentials(step) for step in steps]]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]

    def _steps(self, stage: str) -> list[Json]:
        return _flattened(self.description.get(stage))


def kind_of(model: Json) -> str:
    """Early files do not name it."""
    if "type" in model:
        return model["type"]
    return "BPE" if "merges" in model else "Unigram" if isinstance(model.get("vocab"), list) else "WordPiece"


def tokens_of(model: Json) -> dict[int, str]:
    if isinstance(model["vocab"], list):
        return {number: token for number, (token, _) in enumerate(model["vocab"])}
    return {number: token for token, number in model["vocab"].items()}


def built(description: Json) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(json.dumps(description))
    except Exception as error:  # The library raises no narrower one.
        raise UsageError(f"the tokenizers library cannot read this tokenizer.json: {error}.") from None


def _flattened(step: Json | None) -> list[Json]:
    if not step:
        return []
    if step["type"] != "Sequence":
        return [step]
    parts = step["normalizers"] if "normalizers" in step else step["pretokenizers"]
    return [inner for part in parts for inner in _flattened(part)]


def _essentials(step: Json) -> Json:
    """Later versions of the library spell out defaults that earlier ones left out."""
    if step.get("type") == "Metaspace":
        scheme = step.get("prepend_scheme", "always" if step.get("add_prefix_space", True) else "never")
        step = step | {"prepend_scheme": scheme, "add_prefix_space": None}
    return {
        name: value
        for name, value in step.items()
        if name not in _NO_EFFECT_ON_IDS and bool(value) != (name in _USUALLY_TRUE)
    }
