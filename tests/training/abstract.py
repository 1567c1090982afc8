"""Takes `text` or `bytes` and some settings, and prints that of each step as compiled here."""

import ast
import sys

from benchmarks.abstract import AbstractStep
from bertjax.system import runtime
from bertjax.training.sharding import Layout


def compiled_here(step):
    return step.trace(Layout.of_all_hosts(step.execution.fsdp))[0].lower().compile()


if __name__ == "__main__":
    for argument in sys.argv[2:]:
        compiled = compiled_here(AbstractStep(runtime.hardware(), **ast.literal_eval(argument)))
        print(compiled.as_text() if sys.argv[1] == "text" else runtime.bytes_needed(compiled))
