"""Where paragraphs and documents end in text that has no markup."""

import re
import statistics
from collections.abc import Iterable
from itertools import chain, groupby

from bertjax.data.text.lines import PASSAGE_CHARACTERS, Passages, Unfinished

_SENTENCE_END = re.compile(r"""[.!?…。！？।؟][\s"'”’»)\]」』）]*$""")
_CJK = "[\u3000-\u30ff\u3400-\u9fff\uff00-\uff9f]"
_BREAK_IN_A_WORD = re.compile(f"\n(?<={_CJK}\n)(?={_CJK})")


def is_bert_layout(sample: list[str]) -> bool:
    """Are blocks typically several lines that each end a sentence?"""
    blocks = _blocks(sample)
    several = sum(len(block) > 1 for block in blocks)
    return several >= len(blocks) / 2 and _mostly_end_sentences(_inner_lines(blocks))


def is_hard_wrapped(sample: list[str]) -> bool:
    """Do lines break at a margin rather than at the ends of sentences?"""
    inner = _inner_lines(_blocks(sample))
    if not inner or _mostly_end_sentences(inner):
        return False
    lengths = sorted(map(len, inner))
    return statistics.median(lengths) > 0.75 * lengths[len(lengths) * 9 // 10]


def plain_text(lines: Iterable[str], unit: str, *, wrapped: bool) -> Passages:
    """`unit` is what a document is: a file, a block or a line."""
    held: list[str] = []
    size = 0
    for line in chain(lines, [""]):
        if wrapped and line:
            held.append(line)
            size += len(line)
        elif line:
            yield line
        if held and (not line or size > PASSAGE_CHARACTERS):
            yield unwrapped("\n".join(held))
            held, size = [], 0
        if (unit == "line" and type(line) is not Unfinished) or (unit == "block" and not line):
            yield None


def unwrapped(paragraph: str) -> str:
    """Japanese and Chinese are wrapped anywhere, so no space stood at the break."""
    return _BREAK_IN_A_WORD.sub("", paragraph).replace("\n", " ")


def _blocks(lines: list[str]) -> list[list[str]]:
    return [list(block) for full, block in groupby(lines, bool) if full]


def _inner_lines(blocks: list[list[str]]) -> list[str]:
    """All but each block's last line, which ends a sentence in any layout."""
    return [line for block in blocks for line in block[:-1]]


def _mostly_end_sentences(lines: list[str]) -> bool:
    return sum(bool(_SENTENCE_END.search(line[-12:])) for line in lines) > len(lines) / 2
