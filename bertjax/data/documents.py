"""From a stream of text to documents and sentences, holding only a passage at a time."""

import html
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import NamedTuple

from bertjax.data.sources import Source
from bertjax.errors import require
from bertjax.settings import PrepareSettings

PASSAGE_CHARACTERS = 65_536
_SAMPLE_CHARACTERS = 200_000
_SAMPLE_LINES = 5000

_SENTENCE_END = re.compile(r"""[.!?…。！？।؟][\s"'”’»)\]」』）]*$""")
_DOC_START = re.compile(r'<doc(?:\s+\w+="[^>]*)?>', re.IGNORECASE)
_JSON_RECORD = re.compile(r'\[?\s*\{\s*"[^"]*"\s*:')
_TITLE = re.compile(r'title="(.*)"')
_ESCAPE = re.compile(r"&(?:amp|lt|gt|quot);")
_LEFTOVER_TAG = re.compile(
    r"</?(?:br|nowiki|onlyinclude|includeonly|noinclude|ref|templatestyles)\b[^<>]*>", re.I
)

READINGS = {
    "wikiextractor": "WikiExtractor output, a document per <doc>",
    "block": "a document per block of lines",
    "file": "a document per file",
    "line": "a document per line",
}


class Line(NamedTuple):
    text: str
    whole: bool
    """False for each piece of a very long line but the last."""


Passages = Iterator[str | None]
"""Paragraphs, or pieces of very long ones. None ends a document."""


def read_passages(sources: Iterable[Source], settings: PrepareSettings, readings: Counter[str]) -> Passages:
    """The text of all `sources`. `readings` counts the files by how they were read."""
    for source in sources:
        lines = _lines(source)
        sample = _take_sample(lines)
        lines = chain(sample, lines)
        first = next((line.text for line in sample if line.text), "")
        require(
            settings.format != "auto" or not _JSON_RECORD.match(first),
            f"{source.name} holds JSON, and prepare reads plain text or WikiExtractor's <doc> output.",
        )
        if settings.format == "wikiextractor" or (settings.format == "auto" and _DOC_START.match(first)):
            readings["wikiextractor"] += 1
            yield from _wikiextractor(lines)
        else:
            blocks = [[line.text for line in block] for full, block in groupby(sample, _has_text) if full]
            unit = settings.documents or source.documents or ("block" if _is_bert_layout(blocks) else "file")
            readings[unit] += 1
            yield from _plain_text(lines, unit, wrapped=unit != "line" and _is_hard_wrapped(blocks))
        yield None


def split_sentences(passage: str) -> list[str]:
    # Imported here so that training on a prepared corpus does not need it.
    from sentencex import segment

    # The English rules know the full stops of other scripts too.
    return segment("en", passage)


def _lines(source: Source) -> Iterator[Line]:
    """Stripped lines. A run of blank ones comes as one, so that it cannot change how a file is read."""
    with source.open() as stream:
        carried, blank, pieces = "", True, 0
        while text := carried + stream.readline(PASSAGE_CHARACTERS - len(carried)):
            # UTF-16 and binary files can pass for UTF-8, but they show a NUL at once. Later ones are noise.
            if (pieces := pieces + 1) <= 2 and "\0" in text:
                raise source.undecodable(": it has NUL bytes at its start")
            whole = len(text) < PASSAGE_CHARACTERS or text.endswith("\n")
            cut = len(text) if whole else text.rfind(" ") + 1 or len(text)
            text, carried = text[:cut].replace("\ufeff", "").replace("\0", ""), text[cut:]
            text = unicodedata.normalize("NFC", text).strip()
            if text or not blank:
                yield Line(text, whole)
            blank = whole and not text


def _has_text(line: Line) -> bool:
    return bool(line.text)


def _take_sample(lines: Iterator[Line]) -> list[Line]:
    sample, size = [], 0
    for line in lines:
        sample.append(line)
        size += len(line.text)
        if size > _SAMPLE_CHARACTERS or len(sample) > _SAMPLE_LINES:
            break
    return sample


def _inner_lines(blocks: list[list[str]]) -> list[str]:
    """All but each block's last line, which ends a sentence in any layout."""
    return [line for block in blocks for line in block[:-1]]


def _mostly_end_sentences(lines: list[str]) -> bool:
    return sum(bool(_SENTENCE_END.search(line[-12:])) for line in lines) > len(lines) / 2


def _is_bert_layout(blocks: list[list[str]]) -> bool:
    """Are blocks typically several lines that each end a sentence?"""
    several = sum(len(block) > 1 for block in blocks)
    return several >= len(blocks) / 2 and _mostly_end_sentences(_inner_lines(blocks))


def _is_hard_wrapped(blocks: list[list[str]]) -> bool:
    """Do lines break at a margin rather than at the ends of sentences?"""
    inner = _inner_lines(blocks)
    if not inner or _mostly_end_sentences(inner):
        return False
    lengths = sorted(map(len, inner))
    return statistics.median(lengths) > 0.75 * lengths[len(lengths) * 9 // 10]


def _plain_text(lines: Iterator[Line], unit: str, *, wrapped: bool) -> Passages:
    held: list[str] = []
    size = 0
    for text, whole in chain(lines, [Line("", True)]):
        if text:
            held.append(text)
            size += len(text)
        if held and (not text or not wrapped or size > PASSAGE_CHARACTERS):
            yield " ".join(held)
            held, size = [], 0
        if whole and (unit == "line" or (unit == "block" and not text)):
            yield None


def _wikiextractor(lines: Iterator[Line]) -> Passages:
    title = None
    for text, _ in lines:
        if _DOC_START.match(text) or text.lower() == "</doc>":
            found = _TITLE.search(text)
            title = _unescape(found[1]) if found else None
            yield None
        elif text:
            text = _unescape(text)
            if text != title:  # The first line repeats the title, even in an article with no text.
                yield _LEFTOVER_TAG.sub(" ", text)
            title = None


def _unescape(text: str) -> str:
    # Not html.unescape on the whole: it also rewrites text such as "&copy" in an address.
    return _ESCAPE.sub(lambda found: html.unescape(found[0]), text)
