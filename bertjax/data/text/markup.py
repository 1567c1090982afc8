"""Text formats with markup. Each is a function from lines to passages, and a row in `MARKUPS`."""

import html
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby, islice, pairwise
from typing import NamedTuple

from bertjax.data.text.layouts import is_hard_wrapped, plain_text, unwrapped
from bertjax.data.text.lines import PASSAGE_CHARACTERS, Passages, Unfinished, cleaned, lines_of

_DOC_START = re.compile(r'<doc(?:\s+\w+="[^>]*)?>', re.IGNORECASE)
_TITLE = re.compile(r'title="(.*)"')
_ESCAPE = re.compile(r"&(?:amp|lt|gt|quot);")
_LEFTOVER_TAG = re.compile(
    r"</?(?:br|nowiki|onlyinclude|includeonly|noinclude|ref|templatestyles)\b[^<>]*>", re.I
)
_WIKITEXT_HEADING = re.compile(r"((?:= )+)[^=].* =")
_WIKITEXT_ESCAPE = re.compile(r" @([-,.])@ ")
_AOZORA_NOTE = re.compile(r"(※?)［＃((?:[^［］]|［[^［］]*］)*)］")
_AOZORA_RUBY = re.compile(r"《[^《》]*》|｜")
_CHARACTER_CODE = re.compile(
    r"\b[Uu]\+([0-9A-Fa-f]{4}|2[0-9A-Fa-f]{4})\b|(?<!\d)([12])-(\d\d?)-(\d\d?)(?!\d)"
)
_GUTENBERG_START = re.compile(r"\*\*\* ?START OF TH(E|IS) PROJECT GUTENBERG", re.I)
_GUTENBERG_END = re.compile(r"(\*\*\* ?)?END OF (THE |THIS )?PROJECT GUTENBERG", re.I)
_DEEPEST = 200
_FRONT_MATTER = re.compile(r"\A\s*(---|\+\+\+)\n(?=[\w-]+ ?[:=]).*?\n\1\n", re.DOTALL)
_HTML = re.compile(r"<!--.*?(?:-->|\Z)|<(script|style)\b.*?(?:</\1>|\Z)|</?[a-z][^<>]*>", re.DOTALL | re.I)
_EMBEDDED = re.compile(r"(?<=;base64,)[\w+/=]+")
_LICENCE_LINES = 1000


def _wikiextractor(lines: Iterator[str]) -> Passages:
    title = None
    for text in filter(None, lines):
        if text[0] == "<" and (_DOC_START.match(text) or text.lower() == "</doc>"):
            found = _TITLE.search(text)
            title = _unescape(found[1]) if found else None
            yield None
        else:
            text = _unescape(text)
            if text != title:  # The first line repeats the title, even in an article with no text.
                yield _LEFTOVER_TAG.sub(" ", text)
            title = None


def _unescape(text: str) -> str:
    # Not html.unescape on the whole: it also rewrites text such as "&copy" in an address.
    return _ESCAPE.sub(lambda found: html.unescape(found[0]), text)


def _wikitext(lines: Iterator[str]) -> Passages:
    before, spaced = "", False
    for line, after in pairwise(chain(lines, [""])):
        # A formula can look like a heading, but no blank lines stand around it.
        spaced = spaced or not after
        heading = not (spaced and (before or after)) and _WIKITEXT_HEADING.fullmatch(line)
        if heading and heading[1] == "= ":
            yield None
        elif line and not heading:
            yield _WIKITEXT_ESCAPE.sub(r"\1", line)
        before = line


def _wiki40b(lines: Iterator[str]) -> Passages:
    heading = False
    for line in filter(None, lines):
        if line == "_START_ARTICLE_":
            yield None
        if line.startswith("_START_"):
            heading = line != "_START_PARAGRAPH_"
        elif not heading:
            yield from line.split("_NEWLINE_")


def _aozora(lines: Iterator[str]) -> Passages:
    place = "text"
    for line, after in pairwise(chain(filter(None, lines), [""])):
        if line.startswith("-----") and (place == "legend" or "記号について" in after):
            place = "text" if place == "legend" else "legend"
        elif line.startswith(("底本：", "底本:")):
            place = "colophon"
        elif place == "colophon" and ("ボランティア" in line or after.startswith("-----")):
            place = "text"  # If files were joined, another work follows.
            yield None
        elif place == "text":
            yield _AOZORA_RUBY.sub("", _AOZORA_NOTE.sub(_described_character, line))


def _described_character(note: re.Match[str]) -> str:
    """After ※, a note gives the code of a character that Shift_JIS lacks."""
    code = note[1] and _CHARACTER_CODE.search(note[2])
    if not code:
        return ""
    if code[1]:
        return cleaned(chr(int(code[1], 16)).encode(errors="ignore").decode())
    plane, row, cell = map(int, code.groups()[1:])
    encoded = b"\x8f" * (plane - 1) + bytes([0xA0 + min(row, 95), 0xA0 + min(cell, 95)])
    return cleaned(encoded.decode("euc_jis_2004", "ignore"))


def _gutenberg(lines: Iterator[str]) -> Passages:
    """Each book in the file, without the header and the licence."""
    place = "outside"

    def place_of(line: str) -> str:
        nonlocal place
        marker = "book" if _GUTENBERG_START.match(line) else "outside" if _GUTENBERG_END.match(line) else None
        place = marker or place
        return "marker" if marker else place

    for kind, part in groupby(lines, place_of):
        sample = list(islice(part, _LICENCE_LINES))
        # What is longer than a licence is another book, in files that were joined.
        if kind == "book" or len(sample) == _LICENCE_LINES or sum(map(len, sample)) > 40 * _LICENCE_LINES:
            yield from plain_text(chain(sample, part), "file", wrapped=is_hard_wrapped(sample))  # noqa: B031
            yield None


def _markdown(lines: Iterator[str]) -> Passages:
    """The words that a reader sees, code among them."""
    from markdown_it import MarkdownIt

    parser = MarkdownIt(options_update={"maxNesting": _DEEPEST}).enable(["table", "strikethrough"])
    for number, text in enumerate(_stretches(lines)):
        blocks = parser.parse(text if number else _FRONT_MATTER.sub("", text))
        if any(block.level >= _DEEPEST - 1 for block in blocks):  # The parser has skipped whatever is deeper.
            yield from filter(None, lines_of(text))
            continue
        for block in blocks:
            if block.type == "inline":
                shown = "".join(
                    child.content
                    if child.type in ("text", "code_inline")
                    else _space_for(child.type, child.content)
                    for child in block.children or ()
                )
                yield from filter(None, lines_of(unwrapped(shown)))
            else:
                is_html = block.type == "html_block"
                code = html.unescape(_HTML.sub(" ", block.content)) if is_html else block.content
                yield from filter(None, lines_of(code))


def _space_for(kind: str, content: str) -> str:
    return "\n" if kind.endswith("break") or content.lower().startswith("<br") else ""


def _stretches(lines: Iterable[str]) -> Iterator[str]:
    """Parts of a Markdown file that can be parsed alone, so that a large one is never held whole."""
    held: list[str] = []
    size, fenced, open_image = 0, False, ""
    for line in lines:
        whole, text = type(line) is not Unfinished, _EMBEDDED.sub("", open_image + line)
        held.append(text.removeprefix(open_image) + ("\n" if whole else ""))
        open_image = ";base64," if not whole and text.endswith(";base64,") else ""
        size += len(held[-1])
        fenced ^= line.lstrip().startswith(("```", "~~~"))
        if size > (8 if line.strip() or fenced else 1) * PASSAGE_CHARACTERS:
            yield "".join(held)
            held, size = [], 0
    yield "".join(held)


class Markup(NamedTuple):
    description: str
    read: Callable[[Iterator[str]], Passages]
    shows_in: Callable[[list[str]], object]
    """Whether a file with these first lines, none of them blank, is surely of this format."""


MARKUPS = {
    "wikiextractor": Markup(
        "WikiExtractor output, a document per <doc>", _wikiextractor, lambda top: _DOC_START.match(top[0])
    ),
    "wikitext": Markup(
        "WikiText, a document per article",
        _wikitext,
        lambda top: _WIKITEXT_HEADING.fullmatch(top[0]) and any(line.endswith(" .") for line in top),
    ),
    "wiki40b": Markup("Wiki-40B, a document per article", _wiki40b, lambda top: top[0] == "_START_ARTICLE_"),
    "aozora": Markup(
        "Aozora Bunko text, without ruby and notes",
        _aozora,
        lambda top: "【テキスト中に現れる記号について】" in top,
    ),
    "gutenberg": Markup(
        "Project Gutenberg text, without its licence",
        _gutenberg,
        lambda top: any(map(_GUTENBERG_START.match, top)),
    ),
    "bert": Markup(
        "the original BERT layout, a document per block of lines",
        lambda lines: plain_text(lines, "block", wrapped=False),
        lambda top: False,
    ),
    "markdown": Markup("Markdown, a document per file", _markdown, lambda top: False),
}
