"""Prints the last step that a run has logged in its folder, or 0."""

import sys

from bertjax.system.files import as_path
from bertjax.training.reporting.metrics import read_records

if __name__ == "__main__":
    records = read_records(as_path(sys.argv[1]))
    print(records[-1]["step"] if records else 0)
