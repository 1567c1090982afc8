"""BERT's WordPiece tokenizer, stored as the files that transformers reads."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from etils.epath import Path
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from bertjax.errors import UsageError, require
from bertjax.files import PathLike, as_path, read_json, write_json
from bertjax.hub import model_folder
from bertjax.mecab import Mecab, is_japanese, mecab_of

FILES = ("vocab.txt", "tokenizer.json", "tokenizer_config.json", "added_tokens.json")
CONTINUATION = "##"
MAX_WORD_CHARACTERS = 100
_WORD_CUTTER = pre_tokenizers.Sequence(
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
    """A token that is matched before WordPiece runs, as from transformers' `add_tokens`."""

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


@dataclass(frozen=True)
class Tokenizer:
    """Text to ids. Special tokens never come from text: a literal [SEP] is punctuation and letters."""

    vocabulary: tuple[str, ...]
    lowercase: bool = True
    strip_accents: bool = False
    split_cjk: bool = True
    specials: Specials = Specials()  # noqa: RUF009
    added: tuple[AddedToken, ...] = ()
    cut_long_words: bool = False
    """Whether a word that is too long is cut, and not [UNK]."""
    mecab: Mecab | None = None
    """Finds the words, in place of BERT's rules."""

    def __len__(self) -> int:
        return len(self.vocabulary)

    def __repr__(self) -> str:
        return f"Tokenizer({len(self):,} tokens, {'lower-cased' if self.lowercase else 'cased'})"

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: number for number, token in enumerate(self.vocabulary)}

    def special_id(self, role: str) -> int:
        return self.ids[getattr(self.specials, role)]

    @property
    def special_ids(self) -> list[int]:
        return [self.ids[each] for each in (*self.specials, *(a.content for a in self.added if a.special))]

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers exactly when they have the same tokens and rules."""
        rules = self.lowercase, self.strip_accents, self.split_cjk, self.specials, self.added
        words = self.cut_long_words, self.mecab
        return hashlib.sha256(json.dumps([self.vocabulary, *rules, *words]).encode()).hexdigest()[:16]

    def _pipeline(self, *, match_specials: bool) -> tokenizers.Tokenizer:
        model = models.WordPiece(
            self.ids, unk_token=self.specials.unk, max_input_chars_per_word=MAX_WORD_CHARACTERS
        )
        pipeline = tokenizers.Tokenizer(model)
        if self.mecab:
            pipeline.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        else:
            pipeline.normalizer = normalizers.BertNormalizer(
                lowercase=self.lowercase,
                strip_accents=self.strip_accents,
                handle_chinese_chars=self.split_cjk,
            )
            pipeline.pre_tokenizer = (
                _WORD_CUTTER if self.cut_long_words else pre_tokenizers.BertPreTokenizer()
            )
        pipeline.decoder = decoders.WordPiece()
        added = [each for each in self.added if match_specials or not each.special]
        pipeline.add_tokens([tokenizers.AddedToken(**each._asdict()) for each in added])
        if match_specials:
            cls, sep = self.specials.cls, self.specials.sep
            pipeline.add_special_tokens(list(self.specials))
            pipeline.post_processor = processors.BertProcessing((sep, self.ids[sep]), (cls, self.ids[cls]))
        return pipeline

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        return self._pipeline(match_specials=False)

    @cached_property
    def _added_pattern(self) -> re.Pattern[str] | None:
        longest_first = sorted(
            (each.content for each in self.added if not each.special), key=len, reverse=True
        )
        return re.compile(f"({'|'.join(map(re.escape, longest_first))})") if longest_first else None

    def spaced(self, texts: Sequence[str]) -> Sequence[str]:
        """The texts as `backend` takes them."""
        mecab = self.mecab
        return [mecab.spaced(each, self.lowercase, self._added_pattern) for each in texts] if mecab else texts

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, without [CLS] or [SEP]."""
        require(not isinstance(texts, str), "encode takes a list of texts.")
        texts = self.spaced(texts)
        if len(texts) < 4 and sum(map(len, texts)) < 1000:  # Waking the library's threads would take longer.
            return [self.backend.encode(each).ids for each in texts]
        return [each.ids for each in self.backend.encode_batch_fast(texts)]

    def locate(self, texts: Sequence[str]) -> list[Located]:
        """The same, with where each token is in its text."""
        mecab = self.mecab
        aligned = (
            [mecab.aligned(each, self.lowercase, self._added_pattern) for each in texts] if mecab else []
        )
        located = [
            Located(each.ids, np.array(each.offsets, np.int32).reshape(-1, 2), each.word_ids)
            for each in self.backend.encode_batch([spaced for spaced, _ in aligned] or texts)
        ]
        for (_, offsets, _), (_, origins) in zip(located, aligned, strict=False):
            offsets[:] = origins[offsets - [0, 1], [0, 1]]
        return located

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode([int(each) for each in ids])

    def save(self, folder: Path, **more_settings: Any) -> None:
        (folder / "vocab.txt").write_bytes("".join(f"{each}\n" for each in self.vocabulary).encode())
        settings: dict[str, Any] = {"do_lower_case": self.lowercase}
        if self.mecab:  # No tokenizer.json can say what MeCab does.
            added = {self.ids[each.content]: each._asdict() for each in self.added}
            settings |= self.mecab.settings() | {"added_tokens_decoder": added}
        else:
            (folder / "tokenizer.json").write_bytes(self._pipeline(match_specials=True).to_str().encode())
            settings |= {
                # BertTokenizer would replace the rules in tokenizer.json with its own.
                "tokenizer_class": "PreTrainedTokenizerFast" if self.cut_long_words else "BertTokenizer",
                "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
                "strip_accents": self.strip_accents,
                "tokenize_chinese_chars": self.split_cjk,
            }
        settings |= {f"{role}_token": token for role, token in self.specials._asdict().items()}
        write_json(folder / "tokenizer_config.json", settings | more_settings)

    @classmethod
    def load(cls, source: PathLike) -> "Tokenizer":
        """From a corpus, a run, a Hugging Face folder or Hub name, or a vocab.txt file."""
        path = as_path(source)
        if path.exists() and not path.is_dir():
            require(path.suffix == ".txt", f"{path} is not a vocab.txt file. Give the model's folder.")
            if path.name != "vocab.txt":
                return _assemble(path, _read_vocabulary(path), {}, {}, {})
            source = path.parent
        folder = model_folder(source, FILES)
        whole, settings, added = (read_json(folder / n) if (folder / n).exists() else {} for n in FILES[1:])
        rules: dict[str, Any]
        if is_japanese(settings):
            whole, mecab = {}, mecab_of(source, settings)
            lowercase = bool(settings.get("do_lower_case"))
            rules = {"lowercase": lowercase, "strip_accents": lowercase and not mecab, "split_cjk": False}
            rules |= {"mecab": mecab}
        else:
            rules = {"cut_long_words": whole.get("pre_tokenizer") == json.loads(_WORD_CUTTER.__getstate__())}
            _require_plain_wordpiece(source, whole, settings, rules["cut_long_words"])
        if whole:
            vocabulary = {number: token for token, number in whole["model"]["vocab"].items()}
        else:
            require((folder / "vocab.txt").exists(), f"{source} has no vocab.txt or tokenizer.json.")
            vocabulary = _read_vocabulary(folder / "vocab.txt")
        extra = {number: {"content": token} for token, number in added.items()}
        extra |= {int(number): each for number, each in settings.get("added_tokens_decoder", {}).items()}
        extra |= {each["id"]: each for each in whole.get("added_tokens", [])}
        return replace(_assemble(source, vocabulary, extra, settings, whole.get("normalizer") or {}), **rules)


def _read_vocabulary(path: Path) -> dict[int, str]:
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text.") from None
    # Not splitlines: some vocabularies hold U+2028 as a token.
    return dict(enumerate(text.replace("\r\n", "\n").rstrip("\n").split("\n")))


def _require_plain_wordpiece(
    source: PathLike, whole: dict[str, Any], settings: dict[str, Any], cuts: bool
) -> None:
    name = settings.get("tokenizer_class") or "BertTokenizer"
    parts = [(whole.get(part) or {}).get("type") for part in ("model", "normalizer", "pre_tokenizer")]
    if whole:
        # Early tokenizer.json files do not name their model's type.
        plain = parts[0] in ("WordPiece", None) and parts[1] == "BertNormalizer"
        plain = plain and (parts[2] == "BertPreTokenizer" or cuts)
    else:
        plain = name.removesuffix("Fast") in ("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer")
    found = " + ".join(filter(None, parts)) or name
    require(plain, f"{source} has a tokenizer of another kind ({found}). bertjax reads BERT's WordPiece.")


def _assemble(
    source: PathLike,
    vocabulary: dict[int, str],
    extra: dict[int, dict[str, Any]],
    settings: dict[str, Any],
    normalizer: dict[str, Any],
) -> Tokenizer:
    named = [settings.get(f"{role}_token") or default for role, default in Specials()._asdict().items()]
    specials = Specials(*(each["content"] if isinstance(each, dict) else each for each in named))
    added = tuple(
        AddedToken(**{name: each[name] for name in AddedToken._fields if name in each})
        for _, each in sorted(extra.items())
        if each["content"] not in specials
    )
    by_id = vocabulary | {number: each["content"] for number, each in extra.items()}
    # A repeated line in vocab.txt leaves an id that no text reaches.
    last = {token: number for number, token in sorted(by_id.items())}
    require(max(by_id, default=0) < 2 * len(by_id), f"{source} has an empty or damaged vocabulary.")
    tokens = tuple(
        by_id[n] if last.get(by_id.get(n, "")) == n else f"[gap{n}]" for n in range(max(by_id) + 1)
    )
    missing = [each for each in specials if each not in last]
    require(not missing, f"{source} is not a BERT vocabulary: it lacks {', '.join(missing)}.")

    lowercase = settings.get("do_lower_case", normalizer.get("lowercase"))
    strip_accents = settings.get("strip_accents", normalizer.get("strip_accents"))
    if lowercase is None:
        # A bare vocab.txt does not say how it was made, but text that was stripped left no such tokens.
        words = [each.removeprefix(CONTINUATION) for each in tokens]
        lowercase = not any(each.isascii() and each.isalpha() and not each.islower() for each in words)
        strip_accents = lowercase and not any(map(_has_marks, words))
    return Tokenizer(
        tokens,
        lowercase=lowercase,
        strip_accents=lowercase if strip_accents is None else strip_accents,
        split_cjk=settings.get("tokenize_chinese_chars", normalizer.get("handle_chinese_chars", True)),
        specials=specials,
        added=added,
    )


def _has_marks(token: str) -> bool:
    """Would stripping accents change it? That also takes Hangul syllables apart."""
    return not unicodedata.is_normalized("NFD", token) or "Mn" in map(unicodedata.category, token)
