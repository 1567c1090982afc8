"""Dividing sources among shards, and a shard's text into jobs."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from bertjax.config.settings import PrepareSettings
from bertjax.data.corpus.workers import cores, in_workers
from bertjax.data.sources.opening import Source
from bertjax.data.text.documents import Tally, read_passages
from bertjax.data.text.lines import Passages
from bertjax.messages import log
from bertjax.tokenization.coverage import garbled_length, require_not_garbled

BUNDLE_BYTES = 1_000_000
CHUNK_CHARACTERS = 2_000_000
_JUDGED_CHARACTERS = 200_000
_SECONDS_BETWEEN_REPORTS = 15


class Share(NamedTuple):
    """Some of a source's documents: number `first`, and each `every`th after it."""

    source: Source
    first: int = 0
    every: int = 1


class Chunk(NamedTuple):
    bundle: int
    number: int
    passages: list[str | None]
    tally: Tally
    last: bool = False


class Bundle(NamedTuple):
    """One large file, or several small ones. Iterating over `chunks` reads them."""

    number: int
    shares: list[Share]
    settings: PrepareSettings

    @property
    def size(self) -> int:
        return sum(share.source.size for share in self.shares)

    def chunks(self) -> Iterator[Chunk]:
        chunk, size = Chunk(self.number, 0, [], Tally()), 0
        for source, first, every in self.shares:
            passages = _unless_garbled(source, read_passages(source, self.settings, tally := Tally()))
            for passage in _some_documents(passages, first, every) if every > 1 else passages:
                chunk.passages.append(passage)
                size += 20 + len(passage or "")
                if size > CHUNK_CHARACTERS:
                    yield chunk
                    chunk, size = Chunk(self.number, chunk.number + 1, [], Tally()), 0
            chunk.tally.add(vars(tally))
        yield chunk._replace(last=True)


def _unless_garbled(source: Source, passages: Passages) -> Passages:
    """A file is judged by its start, so that one of noise is refused at once."""
    garbled = characters = 0
    for passage in passages:
        yield passage
        garbled, characters = garbled + garbled_length(passage or ""), characters + len(passage or "")
        if characters > _JUDGED_CHARACTERS:
            break
    require_not_garbled(source.name, garbled, characters)
    yield from passages


def _some_documents(passages: Passages, first: int, every: int) -> Passages:
    number, empty = 0, True
    for passage in passages:
        if number % every == first:
            yield passage
        number, empty = number + (passage is None and not empty), passage is None or (empty and not passage)


def shares_of(sources: list[Source], shard: int, shards: int) -> list[Share]:
    """A small file goes whole to the shard that has least. A large one is dealt out by documents."""
    small, loads, shares = sum(source.size for source in sources) / (8 * shards), [0] * shards, []
    for number, source in enumerate(sources):
        if source.size > small:
            shares.append(Share(source, (shard - number) % shards, shards))
        else:
            lightest = loads.index(min(loads))
            loads[lightest] += source.size + 1
            if lightest == shard:
                shares.append(Share(source))
    return shares


def bundled(shares: list[Share], settings: PrepareSettings, first: int = 0) -> list[Bundle]:
    bundles: list[Bundle] = []
    size = BUNDLE_BYTES
    for share in shares:
        if size >= BUNDLE_BYTES or share.source.size >= BUNDLE_BYTES:
            bundles.append(Bundle(first + len(bundles), [], settings))
            size = 0
        bundles[-1].shares.append(share)
        size += share.source.size
    return bundles


def _read[Result](work: Callable[[Iterable[Chunk]], Result], job: Bundle | Chunk) -> tuple[Result, int]:
    """The result, and roughly how many bytes it stands for."""
    return (work(job.chunks()), job.size) if isinstance(job, Bundle) else (work([job]), CHUNK_CHARACTERS)


def over_chunks[Result](work: Callable[[Iterable[Chunk]], Result], bundles: list[Bundle]) -> Iterator[Result]:
    """`work` gets some chunks at a time. How many workers there are changes no result."""
    if not bundles:
        return
    total = sum(bundle.size for bundle in bundles)
    # Left to one worker, such a file would keep the others idle. So it is read here.
    large = max(total / 32, 2 * BUNDLE_BYTES)
    jobs = (job for bundle in bundles for job in (bundle.chunks() if bundle.size > large else [bundle]))
    useful = total // (2 * BUNDLE_BYTES)
    workers = bundles[0].settings.workers or (min(cores(), useful) if useful > 1 else 1)
    done, reported = 0, time.monotonic()
    for result, size in in_workers(partial(_read, work), jobs, workers):
        yield result
        done += size
        if time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
            log.info(f"{done / 1e6:,.0f} MB read.")
            reported = time.monotonic()
