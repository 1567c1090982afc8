"""prepare: raw text to a corpus."""

import hashlib
import json
from collections import Counter
from dataclasses import asdict
from typing import Any

from etils.epath import Path

from bertjax.data.corpus import FORMAT_VERSION, MANIFEST, Corpus, is_corpus
from bertjax.data.documents import READINGS, read_passages
from bertjax.data.sources import Source, Sources, find_sources
from bertjax.data.vocabulary import train_tokenizer
from bertjax.data.writer import CorpusWriter, hold_out
from bertjax.errors import UsageError, require
from bertjax.files import PathLike, as_path, new_folder, write_json
from bertjax.messages import log
from bertjax.settings import PrepareSettings
from bertjax.tokenizer import Tokenizer

DEFAULT_VOCAB_SIZE = 30_522


def prepare(
    sources: Sources,
    *,
    out: PathLike,
    valid: Sources | None = None,
    tokenizer: PathLike | Tokenizer | None = None,
    **settings: Any,
) -> Corpus:
    """Tokenize `sources` (files, folders, globs or "demo:") into the folder `out`.

    `valid` is text to score on; without it, whole documents are held out. `tokenizer` names a model whose
    vocabulary to reuse; without it, one is trained. `settings` are the fields of `PrepareSettings`.
    If `out` already holds the result of this very call, it is returned as it is.
    """
    chosen = PrepareSettings.given(settings)
    require(
        tokenizer is None or (chosen.vocab_size is None and not chosen.cased),
        "--tokenizer brings its own vocabulary and casing. Leave out --vocab-size and --cased.",
    )
    held = find_sources(valid, chosen.encoding, exclude=[out]) if valid else []
    # A folder of held-out text may lie inside the training folder.
    both = set(held)
    train = [each for each in find_sources(sources, chosen.encoding, exclude=[out]) if each not in both]
    require(train, "every source is also in --valid. Held-out text must be other text.")
    if tokenizer is not None and not isinstance(tokenizer, Tokenizer):
        tokenizer = Tokenizer.load(tokenizer)
    return build_corpus(train, held, as_path(out), tokenizer, chosen)


def build_corpus(
    train: list[Source], held: list[Source], out: Path, tokenizer: Tokenizer | None, settings: PrepareSettings
) -> Corpus:
    digests = [[each.digest() for each in part] for part in (train, held)]
    made_from = [digests, tokenizer and tokenizer.fingerprint, asdict(settings)]
    origin = hashlib.sha256(json.dumps(made_from).encode()).hexdigest()[:16]
    if is_corpus(out):
        corpus = Corpus(out)
        require(
            corpus.manifest["origin"] == origin,
            f"{out} holds a corpus made from other text or settings. Choose another --out.",
        )
        log.info("%s is already prepared.", out)
        return corpus

    readings: Counter[str] = Counter()
    with new_folder(out, MANIFEST) as folder:
        tokenizer = tokenizer or _train_vocabulary(train, settings)
        log.info("Tokenizing.")
        writer = CorpusWriter(folder, tokenizer)
        documents = writer.add(read_passages(train, settings, readings))
        _require_text(len(documents) or not train, train)
        if held:
            held_documents = writer.add(read_passages(held, settings, readings))
            _require_text(len(held_documents), held)
        else:
            documents, held_documents = hold_out(writer.split(documents))
        manifest = writer.finish(documents, held_documents)
        manifest["summary"]["readings"] = dict(readings)
        unknown = manifest["summary"]["unknown_rate"]
        require(
            unknown < 0.5, f"{unknown:.0%} of the tokens are unknown: this vocabulary is not for this text."
        )
        tokenizer.save(folder)
        write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, "origin": origin, **manifest})
    corpus = Corpus(out)
    _describe(corpus)
    return corpus


def _require_text(found: object, sources: list[Source]) -> None:
    if not found:
        raise UsageError(f"{sources[0].name} holds no text{', nor do the other files' * (len(sources) > 1)}.")


def _train_vocabulary(sources: list[Source], settings: PrepareSettings) -> Tokenizer:
    log.info("Training a vocabulary.")
    _require_text(any(read_passages(sources, settings, Counter())), sources)
    texts = filter(None, read_passages(sources, settings, Counter()))
    tokenizer = train_tokenizer(texts, settings.vocab_size or DEFAULT_VOCAB_SIZE, cased=settings.cased)
    if len(tokenizer) < (settings.vocab_size or 0):
        log.warning("the text has words for only %d tokens, not %d.", len(tokenizer), settings.vocab_size)
    return tokenizer


def _describe(corpus: Corpus) -> None:
    summary = corpus.summary
    for reading, files in summary["readings"].items():
        log.info("Read %d file%s as: %s.", files, "s" * (files > 1), READINGS[reading])
    lines = [
        "Training: {documents:,} documents, {sentences:,} sentences, {tokens:,} tokens.",
        "Held out: {valid_documents:,} documents, {valid_tokens:,} tokens.",
        "Vocabulary: {vocab_size:,} tokens; {unknown_rate:.3%} of the text's are [UNK].",
    ]
    log.info("\n".join(lines if summary["documents"] else lines[1:]).format_map(summary))
    log.info(
        "It begins: %s", " ".join(corpus.tokenizer.vocabulary[each] for each in corpus.train.tokens[:30])
    )
    if summary["unknown_rate"] > 0.01:
        log.warning("each [UNK] is a lost word: one with an unknown character, or of over 100 characters.")
