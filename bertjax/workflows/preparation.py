"""prepare: raw text to a corpus."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, asdict, dataclass, replace
from functools import partial
from pathlib import PurePath
from typing import Any

from etils.epath import Path

from bertjax import __version__
from bertjax.config.keywords import Stated, takes
from bertjax.config.settings import PrepareSettings
from bertjax.data.corpus.bundles import Chunk, Share, bundled, over_chunks, shares_of
from bertjax.data.corpus.joining import Given, join, require_all_shards
from bertjax.data.corpus.parts import Parts
from bertjax.data.corpus.prepared import MANIFEST, Corpus, format_for, is_corpus
from bertjax.data.corpus.writer import CorpusWriter
from bertjax.data.sources import tfds
from bertjax.data.sources.finding import (
    Found,
    Sources,
    as_list,
    file_source,
    find_sources,
    is_name,
    is_unread,
)
from bertjax.data.sources.opening import Source, no_text
from bertjax.data.tables.readers import python_table
from bertjax.data.text.documents import READINGS, texts_in
from bertjax.errors import require
from bertjax.messages import counted, log
from bertjax.system.files import PathLike, as_path, new_folder, work_folder, write_json
from bertjax.tokenization.mecab import Mecab
from bertjax.tokenization.tokenizer import Specials, Tokenizer
from bertjax.tokenization.vocabulary import bpe_rules, train_tokenizer
from bertjax.tokenization.word_cache import count_words, summed

DEFAULT_VOCAB_SIZE = 30_522


@dataclass(frozen=True)
class _Prepare(PrepareSettings):
    sources: Sources
    """Files, folders, globs, corpora, "tfds:NAME" or "demo:", or an iterable of texts or records."""
    _: KW_ONLY
    out: PathLike
    """The folder to create."""
    valid: Sources | None = None
    """Text to score on. Default: about 5% of the documents are held out."""
    tokenizer: PathLike | Tokenizer | None = None
    """A model, corpus, vocab.txt or tokenizer.json whose vocabulary to reuse. Default: one is trained."""


@takes(_Prepare)
def prepare(call: _Prepare, stated: Stated) -> Corpus:
    """Tokenize raw text into a corpus. The same call again goes on where this one stopped, or returns it."""
    settings, tokenizer = PrepareSettings(**stated), call.tokenizer
    if tokenizer is not None and not isinstance(tokenizer, Tokenizer):
        tokenizer = Tokenizer.load(tokenizer)
    held_out = [] if call.valid is None else as_list(call.valid)
    return build_corpus(as_list(call.sources), held_out, as_path(call.out), tokenizer, settings)


def build_corpus(
    training: list[Any],
    held_out: list[Any],
    out: Path,
    tokenizer: Tokenizer | None,
    settings: PrepareSettings,
    exclude: Path | None = None,
) -> Corpus:
    """The first two are lists as `as_list` gives them. Nothing under `exclude` is read."""
    require(
        training or (held_out and tokenizer), "no source was given. Name a file, a folder, a glob or demo:."
    )
    with work_folder(out, is_corpus(out)) as work:
        train = _find(training, work / "train", settings, exclude or out)
        held = _find(tfds.held_out(held_out), work / "valid", settings, exclude or out)
        # A folder of held-out text may lie inside the training folder.
        both = set(held.sources)
        train.sources = [source for source in train.sources if source not in both]
        require(
            train.sources or train.corpora or not training,
            "every source is also in --valid. Held-out text must be other text.",
        )
        corpora = [[Corpus(path) for path in found.corpora] for found in (train, held)]
        if not settings.some_shards:
            require_all_shards(corpora[0])
        tokenizer = _given_tokenizer(tokenizer, corpora[0] + corpora[1], settings)

        own = bundled(shares_of(train.sources, *settings.shard_of), settings)
        # Each shard has all the held-out text, so that none trains on it.
        others = bundled([Share(source) for source in held.sources], settings, len(own))
        read = [share.source for bundle in own for share in bundle.shares] if tokenizer else train.sources
        digests = _digests(read + held.sources)
        contents = [[(digests[s.source], s.first, s.every) for s in bundle.shares] for bundle in own + others]
        rules = asdict(replace(settings, workers=None))
        if not settings.bpe:  # So that a corpus from before that setting is still known for the same.
            del rules["bpe"]
        fingerprints = [[corpus.fingerprint for corpus in part] for part in corpora]
        origin = _hash(
            list(digests.values()), len(read), fingerprints, tokenizer and tokenizer.fingerprint, rules
        )
        if is_corpus(out):
            return _already_prepared(out, origin, settings)

        tokenizer = tokenizer or _vocabulary(train.sources, settings, work / origin)
        # Another release may read or cut the same text otherwise.
        keys = [_hash(content, tokenizer.fingerprint, rules, __version__) for content in contents]
        parts = Parts(work, tokenizer, keys)
        log.info("Tokenizing." if own or others else "Joining the corpora.")
        parts.make(own + others)
        with new_folder(out, MANIFEST) as folder:
            given = Given(own, corpora[0]), Given(others, corpora[1])
            manifest = join(CorpusWriter(folder, tokenizer), parts, *given, settings.shard)
            manifest["summary"]["skipped_files"] = train.skipped + held.skipped
            tokenizer.save(folder)
            header = {"format_version": format_for(tokenizer), "origin": origin, "shard": settings.shard_of}
            write_json(folder / MANIFEST, header | manifest)
    corpus = Corpus(out)
    _describe(corpus.summary)
    return corpus


def _find(given: list[Any], scratch: Path, settings: PrepareSettings, exclude: Path) -> Found:
    def unwanted(path: Path) -> bool:
        dangling = os.path.islink(path) and not os.path.exists(path)
        return is_unread(path) or dangling or any(map(PurePath(path).match, settings.exclude))

    found = find_sources(filter(is_name, given), settings.encoding, exclude=[exclude], unwanted=unwanted)
    for number, data in enumerate(source for source in given if not is_name(source)):
        # It is read twice, and a generator would not allow that.
        with (path := scratch.with_name(f"{scratch.name}-{number}.jsonl")).open("w") as file:
            for text in texts_in(python_table(data, ["text"]), settings.text_field):
                file.write(json.dumps({settings.text_field or "text": text}) + "\n")
        require(path.stat().length, "the data holds no text.")
        found.sources.append(replace(file_source(path), name="the data", records=partial(_json_lines, path)))
    return found


def _json_lines(path: Path) -> Iterator[Any]:
    with path.open() as file:
        yield from map(json.loads, file)


def _given_tokenizer(
    tokenizer: Tokenizer | None, corpora: list[Corpus], settings: PrepareSettings
) -> Tokenizer | None:
    for corpus in corpora:
        require(not settings.shard, f"{corpus.path} is already prepared, so it cannot be sharded.")
        require(
            corpus.tokenizer == (tokenizer := tokenizer or corpus.tokenizer),
            f"{corpus.path} was tokenized with another vocabulary than the rest. Prepare them all with the "
            "same --tokenizer.",
        )
    require(
        tokenizer is None or not (settings.vocab_size or settings.cased or settings.mecab or settings.bpe),
        f"{'a corpus' if corpora else '--tokenizer'} brings its own vocabulary and rules. "
        "Leave out --vocab-size, --cased, --mecab and --bpe.",
    )
    return tokenizer


def _digests(sources: list[Source]) -> dict[Source, str]:
    with ThreadPoolExecutor() as threads:
        # In batches, so that a million small files do not make a million futures.
        batches = (sources[start::32] for start in range(32))
        found = threads.map(lambda batch: {source: source.digest() for source in batch}, batches)
        digests = {source: digest for digests in found for source, digest in digests.items()}
    return {source: digests[source] for source in sources}


def _hash(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


def _already_prepared(out: Path, origin: str, settings: PrepareSettings) -> Corpus:
    corpus = Corpus(out)
    require(
        corpus.manifest["origin"] == origin,
        f"{out} holds a corpus made from other text or settings. Choose another --out"
        f"{' for each shard' if settings.shard else ''}.",
    )
    log.info("%s is already prepared.", out)
    return corpus


def _count(rules: Tokenizer, chunks: Iterable[Chunk]) -> dict[str, int]:
    return summed(count_words(list(filter(None, chunk.passages)), rules) for chunk in chunks)


def _vocabulary(sources: list[Source], settings: PrepareSettings, saved: Path) -> Tokenizer:
    """From all the text, so that each shard trains the same one."""
    if (saved / "tokenizer_config.json").exists():
        return Tokenizer.load(saved)
    log.info("Training a vocabulary.")
    rules = Tokenizer(tuple(Specials()), lowercase=not settings.cased)
    rules = replace(rules, mecab=Mecab(), split_cjk=False) if settings.mecab else rules
    rules = bpe_rules(lowercase=not settings.cased) if settings.bpe else rules
    counts = summed(
        over_chunks(partial(_count, rules), bundled([Share(source) for source in sources], settings))
    )
    if not counts:
        raise no_text(sources)
    tokenizer = train_tokenizer(counts, settings.vocab_size or DEFAULT_VOCAB_SIZE, rules)
    if len(tokenizer) < (settings.vocab_size or 0):
        log.warning("the text has words for only %d tokens, not %d.", len(tokenizer), settings.vocab_size)
    with new_folder(saved, "tokenizer_config.json") as folder:
        tokenizer.save(folder)
    return tokenizer


def _describe(summary: dict[str, Any]) -> None:
    for reading, count in summary["readings"].items():
        log.info("Read %s as: %s.", counted(count, "source"), READINGS[reading])
    for reading, count in summary["left_out_characters"].items():
        log.info(f"Left out by the {reading} reader: {count:,} characters. `--format text` keeps them.")
    training = "Training: {documents:,} documents, {sentences:,} sentences, {tokens:,} tokens."
    lines = [
        training if summary["documents"] else "",
        "Held out: {valid_documents:,} documents, {valid_tokens:,} tokens.",
        "Dropped: {duplicates:,} documents that repeat others." if summary["duplicates"] else "",
        "Not trained on: {copied_tokens:,} tokens that repeat held-out text."
        if summary["copied_tokens"]
        else "",
        "Vocabulary: {vocab_size:,} tokens. [UNK] is {unknown_rate:.3%} of all the text, and "
        "{valid_unknown_rate:.3%} of what is held out.",
    ]
    log.info("%s", "\n".join(filter(None, lines)).format_map(summary))
    log.info("Some sentences:\n  %s", "\n  ".join(summary["sample"]))
    if summary["unknown_rate"] > 0.01:
        log.warning("each [UNK] is a lost word: one with an unknown character, or of over 100 characters.")
