"""The built-in corpus: the running Python's own documentation, so that nothing is downloaded."""

import re
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

_NOT_LIBRARY = {"test", "tests", "idle_test", "site-packages", "dist-packages", "encodings", "lib2to3"}
_DOCSTRING = re.compile(r'^[ \t]*(r?""".*?""")', re.MULTILINE | re.DOTALL)


@cache
def demo_text() -> str:
    """A paragraph a line, with a blank line after each topic of the language reference and each module."""
    documents = [*dict.fromkeys(topics.values()), *_library_docstrings()]
    blocks = ("\n".join(_prose(document)) for document in documents)
    return "\n\n".join(filter(None, blocks))


def _library_docstrings() -> Iterator[str]:
    root = Path(sysconfig.get_path("stdlib"))
    folders = [path for path in root.iterdir() if path.is_dir() and path.name not in _NOT_LIBRARY]
    for path in sorted([*root.glob("*.py"), *(path for folder in folders for path in folder.rglob("*.py"))]):
        if _NOT_LIBRARY.isdisjoint(path.relative_to(root).parts):
            # A pattern is enough, and far quicker than parsing each module.
            yield "\n\n".join(_DOCSTRING.findall(path.read_text("utf-8", "replace")))


def _prose(text: str) -> Iterator[str]:
    """The paragraphs that are sentences, not code or tables."""
    for paragraph in re.split(r'\n\s*\n|r?"""', text):
        words = paragraph.replace("*", "").split()
        if len(words) >= 4 and words[-1].endswith(".") and sum(map(str.isalpha, words)) > 0.6 * len(words):
            yield " ".join(words)
