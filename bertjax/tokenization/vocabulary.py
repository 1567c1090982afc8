"""Training a WordPiece or byte-level BPE vocabulary: the same text always gives the same one."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import tokenizers
from tokenizers import models, pre_tokenizers, trainers

from bertjax.errors import require
from bertjax.tokenization.pipeline import Json, tokens_of
from bertjax.tokenization.pipeline_parts import bert_template, byte_level, pipeline_tokenizer
from bertjax.tokenization.tokenizer import CONTINUATION, MAX_WORD_CHARACTERS, Specials, Tokenizer

_SAMPLED_WORDS_PER_TOKEN = 400
_RARE_SHARE = 1e-4
_MAX_WORD_BYTES = 3 * MAX_WORD_CHARACTERS
_UNCASED = Tokenizer(tuple(Specials()))
_LARGE_SCRIPTS = re.compile("[\u3400-\u9fff\uac00-\ud7af]")
_RUNS_ON = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]")
"""Thai, Lao, Burmese and Khmer put spaces only between phrases."""


def train_tokenizer(raw_words: Mapping[str, int], size: int, rules: Tokenizer = _UNCASED) -> Tokenizer:
    """`rules` with a vocabulary of `size` tokens, or fewer if the text has too few words.

    `raw_words` counts the pieces of the text, cut between words.
    """
    if rules.pipeline:
        return _train_bpe(raw_words, size, rules, rules.pipeline.description)
    running_on = sum(n * len(word) for word, n in raw_words.items() if _RUNS_ON.search(word))
    if running_on > 1e-3 * sum(n * len(word) for word, n in raw_words.items()) and not rules.mecab:
        rules = replace(rules, cut_long_words=True)
    words, characters = _count(raw_words, rules)
    require(words, "the sources hold no text.")
    letters = _alphabet(characters, size, rules)
    # The trainer numbers ##c pieces in hash order unless it is handed them first.
    fixed = [*Specials(), *sorted(letter for letter in letters if letter.startswith(CONTINUATION))]
    trainer = trainers.WordPieceTrainer(
        vocab_size=size,
        special_tokens=fixed,
        initial_alphabet=[letter for letter in letters if len(letter) == 1],
        show_progress=False,
    )
    usable = {w: n for w, n in words.items() if len(w) <= MAX_WORD_CHARACTERS and letters.issuperset(w)}
    ids = _learnt(models.WordPiece(), trainer, usable, size).get_vocab()
    return replace(rules, vocabulary=tuple(sorted(ids, key=ids.__getitem__)), compose=not rules.mecab)


def bpe_rules(*, lowercase: bool) -> Tokenizer:
    """Byte-level BPE without merges. It puts a space before a text, so that the first word is as others."""
    normalizers = [{"type": "NFC"}, *([{"type": "Lowercase"}] if lowercase else [])]
    stages = dict.fromkeys(["pre_tokenizer", "decoder"], byte_level(add_prefix_space=True))
    tokens = *Specials(), *sorted(pre_tokenizers.ByteLevel.alphabet())
    model = {"type": "BPE", "vocab": {token: number for number, token in enumerate(tokens)}, "merges": []}
    description = {
        "version": "1.0",
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "post_processor": bert_template(Specials(), tokens),
    }
    return _with_model(description | stages, model)


def _with_model(description: Json, model: Json) -> Tokenizer:
    tokens = tuple(token for _, token in sorted(tokens_of(model).items()))
    # The space before a word is in its token, and so a mask hides that too.
    mask = {tokens.index(Specials().mask): {"lstrip": True}}
    return pipeline_tokenizer("the text", description | {"model": model}, tokens, mask, Specials())


def _train_bpe(raw_words: Mapping[str, int], size: int, rules: Tokenizer, description: Json) -> Tokenizer:
    require(size >= len(rules), f"vocab_size {size} cannot hold every byte. It needs {len(rules)} or more.")
    words: Counter[str] = Counter()
    for raw_word, count in raw_words.items():
        for word in _words(raw_word, rules):
            words[word] += count
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=list(Specials()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    usable = {word: count for word, count in words.items() if len(word) <= _MAX_WORD_BYTES}
    return _with_model(
        description, json.loads(_learnt(models.BPE(), trainer, usable, size).to_str())["model"]
    )


def _learnt(
    model: models.Model, trainer: trainers.Trainer, words: dict[str, int], size: int
) -> tokenizers.Tokenizer:
    learner = tokenizers.Tokenizer(model)
    learner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    learner.train_from_iterator(_sample(words, size * _SAMPLED_WORDS_PER_TOKEN), trainer)
    return learner


def _words(text: str, rules: Tokenizer) -> list[str]:
    backend = rules.for_corpora.backend
    normalized = backend.normalizer.normalize_str(text) if backend.normalizer else text
    return [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(normalized)]


def _count(raw_words: Mapping[str, int], rules: Tokenizer) -> tuple[Counter[str], Counter[str]]:
    """Counts of normalised words and of characters."""
    words: Counter[str] = Counter()
    characters: Counter[str] = Counter()
    # Normalising is slow, so each spelling goes through it once, with the others of its count.
    by_count = defaultdict(list)
    for raw_word, count in raw_words.items():
        by_count[count].append(raw_word)
    for count, group in by_count.items():
        for start in range(0, len(group), 256):
            found = _words(" ".join(group[start : start + 256]), rules)
            words.update({word: n * count for word, n in Counter(found).items()})
            characters.update({character: n * count for character, n in Counter("".join(found)).items()})
    return words, characters


def _alphabet(characters: Counter[str], size: int, rules: Tokenizer) -> set[str]:
    """Every character, as c and ##c. Past a quarter of the vocabulary, the very rarest are left out.

    Where kanji or Hangul are the text's own script, even rare ones are words, and they may fill more.
    """
    own = {character: count for character, count in characters.items() if _LARGE_SCRIPTS.match(character)}
    own = own if sum(own.values()) > 0.05 * characters.total() else {}
    letters: set[str] = set()
    rare = _RARE_SHARE * characters.total()
    uncovered = characters.total()
    for character, count in sorted(characters.items(), key=lambda item: (-item[1], item[0])):
        if len(letters) >= size * (0.8 if character in own else 0.25) and uncovered <= rare:
            continue
        continues_words = len(_words(f"a{character}", rules)) == 1
        letters |= {character, CONTINUATION + character} if continues_words else {character}
        uncovered -= count
    needed = len(letters) + len(Specials())
    require(
        needed <= size, f"vocab_size {size} cannot hold this text's characters. It needs {needed} or more."
    )
    return letters


def _sample(words: dict[str, int], budget: int) -> Iterator[str]:
    """Text in which the words keep their proportions, since the trainer takes no counts."""
    total = sum(words.values())
    kept = min(budget, total)
    seen = 0
    for word in sorted(words):
        repeats = (seen + words[word]) * kept // total - seen * kept // total
        seen += words[word]
        for done in range(0, repeats, 1000):
            yield f"{word} " * min(1000, repeats - done)
