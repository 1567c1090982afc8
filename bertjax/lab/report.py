"""report: runs or a study to one page."""

from bertjax.errors import require
from bertjax.lab.page import START, page
from bertjax.lab.results import Results, Runs, compare
from bertjax.system.files import PathLike, as_path, replace_text


def report(runs: Runs, *, out: PathLike, target_loss: float | None = None) -> Results:
    """Write what `compare` finds for `runs` and `target_loss` as the HTML file `out`.

    It replaces an earlier report, and nothing else.
    """
    path = as_path(out)
    if path.exists():
        with path.open("rb") as file:
            require(file.read(len(START)) == START.encode(), f"{path} is not a report. Choose another --out.")
    results = compare(runs, target_loss)
    replace_text(path, page(results.content()))
    return results
