"""prepare: raw text to a corpus."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
from etils.epath import Path

from bertjax.data import tfds
from bertjax.data.bundles import Bundle, Chunk, Share, bundled, over_chunks, shares_of
from bertjax.data.corpus import FORMAT_VERSION, MANIFEST, Corpus, is_corpus
from bertjax.data.documents import READINGS, texts_in
from bertjax.data.holdout import hold_out
from bertjax.data.parts import Parts
from bertjax.data.source import Source
from bertjax.data.sources import Found, Sources, as_list, file_source, find_sources, is_name
from bertjax.data.spellings import count_spellings, summed
from bertjax.data.tables import python_table
from bertjax.data.vocabulary import train_tokenizer
from bertjax.data.writer import CorpusWriter
from bertjax.errors import UsageError, require
from bertjax.files import PathLike, as_path, new_folder, work_folder, write_json
from bertjax.mecab import Mecab
from bertjax.messages import log
from bertjax.settings import PrepareSettings
from bertjax.tokenizer import Specials, Tokenizer

DEFAULT_VOCAB_SIZE = 30_522


def prepare(
    sources: Sources,
    *,
    out: PathLike,
    valid: Sources | None = None,
    tokenizer: PathLike | Tokenizer | None = None,
    **settings: Any,
) -> Corpus:
    """Tokenize `sources` into the folder `out`.

    They are files, folders, globs, prepared corpora, "tfds:NAME" or "demo:", or an iterable of texts or
    records, such as a Hugging Face dataset. `valid` is text to score on; without it, whole documents are held
    out. `tokenizer` names a model whose vocabulary to reuse; without it, one is trained. `settings` are the
    fields of `PrepareSettings`. The same call again goes on where this one stopped, or returns its result.
    """
    chosen, train = PrepareSettings.given(settings), as_list(sources)
    if tokenizer is not None and not isinstance(tokenizer, Tokenizer):
        tokenizer = Tokenizer.load(tokenizer)
    return build_corpus(train, [] if valid is None else as_list(valid), as_path(out), tokenizer, chosen)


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
        train.sources = [each for each in train.sources if each not in both]
        require(
            train.sources or train.corpora or not training,
            "every source is also in --valid. Held-out text must be other text.",
        )
        corpora = [[Corpus(path) for path in each.corpora] for each in (train, held)]
        tokenizer = _given_tokenizer(tokenizer, corpora[0] + corpora[1], settings)

        own = bundled(shares_of(train.sources, *settings.shard_of), settings)
        # Each shard has all the held-out text, so that none trains on it.
        others = bundled([Share(each) for each in held.sources], settings, len(own))
        read = [share.source for each in own for share in each.shares] if tokenizer else train.sources
        digests = _digests(read + held.sources)
        contents = [[(digests[s.source], s.first, s.every) for s in each.shares] for each in own + others]
        rules = asdict(replace(settings, workers=None))
        fingerprints = [[each.fingerprint for each in part] for part in corpora]
        origin = _hash(
            list(digests.values()), len(read), fingerprints, tokenizer and tokenizer.fingerprint, rules
        )
        if is_corpus(out):
            return _already_prepared(out, origin, settings)

        tokenizer = tokenizer or _vocabulary(train.sources, settings, work / origin)
        parts = Parts(work, tokenizer, [_hash(each, tokenizer.fingerprint, rules) for each in contents])
        log.info("Tokenizing." if own or others else "Joining the corpora.")
        parts.make(own + others)
        with new_folder(out, MANIFEST) as folder:
            manifest = _join(CorpusWriter(folder, tokenizer), parts, own, others, corpora, settings)
            manifest["summary"]["skipped_files"] = train.skipped + held.skipped
            tokenizer.save(folder)
            header = {"format_version": FORMAT_VERSION, "origin": origin, "shard": settings.shard_of}
            write_json(folder / MANIFEST, header | manifest)
    corpus = Corpus(out)
    _describe(corpus.summary)
    return corpus


def _find(given: list[Any], scratch: Path, settings: PrepareSettings, exclude: Path) -> Found:
    found = find_sources(filter(is_name, given), settings.encoding, exclude=[exclude])
    for number, data in enumerate(each for each in given if not is_name(each)):
        # It is read twice, and a generator would not allow that.
        with (path := scratch.with_name(f"{scratch.name}-{number}.jsonl")).open("w") as file:
            for text in texts_in(python_table(data, ["text"]), settings.text_field):
                file.write(json.dumps({settings.text_field or "text": text}) + "\n")
        require(path.stat().length, "the data holds no text.")
        found.sources.append(replace(file_source(path), name="the data.jsonl"))
    return found


def _given_tokenizer(
    tokenizer: Tokenizer | None, corpora: list[Corpus], settings: PrepareSettings
) -> Tokenizer | None:
    for each in corpora:
        require(not settings.shard, f"{each.path} is already prepared, so it cannot be sharded.")
        require(
            each.tokenizer == (tokenizer := tokenizer or each.tokenizer),
            f"{each.path} was tokenized with another vocabulary than the rest. Prepare them all with the "
            "same --tokenizer.",
        )
    require(
        tokenizer is None or not (settings.vocab_size or settings.cased or settings.mecab),
        f"{'a corpus' if corpora else '--tokenizer'} brings its own vocabulary and rules. "
        "Leave out --vocab-size, --cased and --mecab.",
    )
    return tokenizer


def _digests(sources: list[Source]) -> dict[Source, str]:
    with ThreadPoolExecutor() as threads:
        batches = (sources[start::32] for start in range(32))
        found = threads.map(lambda batch: {each: each.digest() for each in batch}, batches)
        digests = {source: digest for each in found for source, digest in each.items()}
    return {each: digests[each] for each in sources}


def _hash(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


def _already_prepared(out: Path, origin: str, settings: PrepareSettings) -> Corpus:
    corpus = Corpus(out)
    require(
        corpus.manifest["origin"] == origin,
        f"{out} holds a corpus made from other text or settings. Choose another --out"
        f"{' for each shard' * bool(settings.shard)}.",
    )
    log.info("%s is already prepared.", out)
    return corpus


def _require_text(found: object, sources: list[Source], settings: PrepareSettings) -> None:
    if not found:
        require(not settings.shard, f"shard {settings.shard} has no text. Use fewer shards.")
        raise UsageError(f"{sources[0].name} holds no text{', nor do the other files' * (len(sources) > 1)}.")


def _count(rules: Tokenizer, chunks: Iterable[Chunk]) -> dict[str, int]:
    return summed(count_spellings(list(filter(None, each.passages)), rules) for each in chunks)


def _vocabulary(sources: list[Source], settings: PrepareSettings, saved: Path) -> Tokenizer:
    """From all the text, so that each shard trains the same one."""
    if (saved / "vocab.txt").exists():
        return Tokenizer.load(saved)
    log.info("Training a vocabulary.")
    rules = Tokenizer(tuple(Specials()), lowercase=not settings.cased)
    rules = replace(rules, mecab=Mecab(), split_cjk=False) if settings.mecab else rules
    counts = summed(over_chunks(partial(_count, rules), bundled([Share(each) for each in sources], settings)))
    _require_text(counts, sources, replace(settings, shard=None))
    tokenizer = train_tokenizer(counts, settings.vocab_size or DEFAULT_VOCAB_SIZE, rules)
    if len(tokenizer) < (settings.vocab_size or 0):
        log.warning("the text has words for only %d tokens, not %d.", len(tokenizer), settings.vocab_size)
    with new_folder(saved, "vocab.txt") as folder:
        tokenizer.save(folder)
    return tokenizer


def _join(
    writer: CorpusWriter,
    parts: Parts,
    own: list[Bundle],
    others: list[Bundle],
    corpora: list[list[Corpus]],
    settings: PrepareSettings,
) -> dict[str, Any]:
    readings: Counter[str] = +Counter(corpus=sum(map(len, corpora)))
    train, valid = ([writer.add(parts.read(each, readings))] for each in (own, others))
    for bundles, (numbers,), chosen in (own, train, settings), (others, valid, replace(settings, shard=None)):
        sources = [share.source for each in bundles for share in each.shares]
        _require_text(len(numbers) or not (bundles or chosen.shard), sources, chosen)
    for corpus in corpora[0]:
        theirs, held = writer.add_corpus(corpus)
        # Each shard has held out a share of its own, and together they would be too much.
        anew = corpus.manifest["shard"][1] > 1 and corpus.manifest["held_out"] != "given"
        train, valid = [*train, np.union1d(theirs, held) if anew else theirs], valid + [held] * (not anew)
    for corpus in corpora[1]:
        valid += writer.add_corpus(corpus)
    _warn_of_missing_shards(corpora[0])

    numbers, held = np.concatenate(train), np.concatenate(valid)
    documents, held_documents = writer.distinct(numbers, held)
    require(
        len(documents) or not len(numbers), "every document is also held out. --valid must be other text."
    )
    duplicates = len(numbers) + len(held) - len(documents) - len(held_documents)
    how, count = "given", len(documents)
    if not len(held_documents):
        documents, held_documents = hold_out(writer.split(documents))
        how = "ending" if len(documents) == count else "chosen"
    manifest = writer.finish(documents, held_documents)
    manifest["held_out"] = how
    manifest["summary"] |= {"duplicates": duplicates, "readings": dict(readings)}
    unknown = manifest["summary"]["unknown_rate"]
    require(unknown < 0.5, f"{unknown:.0%} of the tokens are unknown: this vocabulary is not for this text.")
    return manifest


def _warn_of_missing_shards(corpora: list[Corpus]) -> None:
    shards = {tuple(each.manifest["shard"]) for each in corpora}
    if missing := sorted({(n, count) for _, count in shards for n in range(count)} - shards):
        log.warning(
            "these shards are not among the corpora: %s.", ", ".join(f"{n}/{of}" for n, of in missing)
        )


def _describe(summary: dict[str, Any]) -> None:
    for reading, count in summary["readings"].items():
        log.info("Read %d source%s as: %s.", count, "s" * (count > 1), READINGS[reading])
    lines = {
        "Training: {documents:,} documents, {sentences:,} sentences, {tokens:,} tokens.": summary[
            "documents"
        ],
        "Held out: {valid_documents:,} documents, {valid_tokens:,} tokens.": True,
        "Dropped: {duplicates:,} documents that repeat others.": summary["duplicates"],
        "Vocabulary: {vocab_size:,} tokens. [UNK] is {unknown_rate:.3%} of all the text, and "
        "{valid_unknown_rate:.3%} of what is held out.": True,
    }
    log.info("%s", "\n".join(line for line, shown in lines.items() if shown).format_map(summary))
    log.info("Some sentences:\n  %s", "\n  ".join(summary["sample"]))
    if summary["unknown_rate"] > 0.01:
        log.warning("each [UNK] is a lost word: one with an unknown character, or of over 100 characters.")
