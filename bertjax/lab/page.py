"""Results as HTML that needs no network and runs no script."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any, NamedTuple

START = '<!doctype html>\n<meta charset="utf-8"><meta name="generator" content="bertjax">\n'
_STYLE = """<style>
.bertjax { font: 15px/1.45 system-ui, sans-serif; max-width: 62rem; margin: auto; padding: 0 1rem }
.bertjax div { overflow-x: auto }
.bertjax table { border-collapse: collapse; font-variant-numeric: tabular-nums }
.bertjax th, .bertjax td { padding: .15rem .7rem; text-align: left; white-space: nowrap }
.bertjax .first td { border-top: 1px solid #8888 }
.bertjax .better { color: #1a7f37; font-weight: 600 }
.bertjax .worse { color: #cf222e; font-weight: 600 }
.bertjax img { width: 100% }
</style>"""


class Content(NamedTuple):
    title: str
    table: list[list[str]]
    """Under its header."""
    csv: str
    notes: list[str]
    arms: list[str]
    differences: dict[str, list[Any]]
    """The settings that differ, with each arm's value."""
    figures: dict[str, Any]
    several_seeds: bool


def page(content: Content) -> str:
    head = f'<meta name="viewport" content="width=device-width"><title>{escape(content.title)}</title>'
    return f'{START}{head}<link rel="icon" href="data:,">\n{fragment(content)}\n'


def fragment(content: Content) -> str:
    parts = [f"<h1>{escape(content.title)}</h1>", _table(content.table)]
    parts += [f"<p>{escape(note)}</p>" for note in content.notes]
    link = _data("text/csv", content.csv.encode("utf-8-sig", "backslashreplace"))
    parts.append(f'<p><a download="results.csv" href="{link}">This table as CSV</a></p>')
    if content.differences:
        columns = [[name, *map(_setting, values)] for name, values in content.differences.items()]
        rows = list(zip(["Arm", *content.arms], *columns, strict=True))
        parts += ["<h2>Settings that differ</h2>", _table(rows)]
    for title, figure in content.figures.items():
        figure.savefig(picture := io.BytesIO(), format="png", dpi=140)
        parts += [f"<h2>{title}</h2>", f'<img alt="{title}" src="{_data("image/png", picture.getvalue())}">']
    if content.several_seeds:
        parts.append("<p>A line is the mean of an arm's seeds, and its band their range.</p>")
    return "\n".join([_STYLE, '<section class="bertjax">', *parts, "</section>"])


def _setting(value: Any) -> str:
    return "" if value is None else str(value)


def _data(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _table(rows: Sequence[Sequence[str]]) -> str:
    """A first cell is shown only where it changes."""

    def cells(texts: Iterable[str]) -> str:
        return "".join(
            f"<td class={text}>{text}</td>" if text in ("better", "worse") else f"<td>{escape(text)}</td>"
            for text in texts
        )

    lines = [f"<tr>{''.join(f'<th>{escape(cell)}</th>' for cell in rows[0])}</tr>"]
    for above, (first, *rest) in zip([None, *(row[0] for row in rows[1:])], rows[1:], strict=False):
        new = first != above
        lines.append(f"<tr{' class=first' if new else ''}>{cells([first if new else '', *rest])}</tr>")
    return "<div><table>\n" + "\n".join(lines) + "\n</table></div>"
