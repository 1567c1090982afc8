"""What pretrained models are worth: their dev scores on five tasks, all with `finetune`'s defaults.

    python benchmarks/quality.py DATA runs/tiny google/bert_uncased_L-2_H-128_A-2

DATA holds glue/{SST-2,MRPC,STS-B,QQP,QNLI}, ner/{wnut17,wikigold} and squad.
"""

import argparse
import json
import logging
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import bertjax as bj


class Task(NamedTuple):
    name: str
    train: str
    dev: str | None
    epochs: int
    metric: str
    max_len: int = 128


def glue(folder, epochs, metric="accuracy"):
    name = folder.lower().replace("-", "")
    return Task(name, f"glue/{folder}/train.tsv", f"glue/{folder}/dev.tsv", epochs, metric)


TABLE = {
    "SST-2": glue("SST-2", 1),
    "MRPC": glue("MRPC", 3),
    "STS-B": glue("STS-B", 3, "pearson"),
    "WNUT-17": Task("ner", "ner/wnut17/wnut17train.conll", "ner/wnut17/emerging.dev.conll", 5, "f1"),
    "SQuAD": Task("squad", "squad/train-v1.1-subset.json", "squad/dev-v1.1.json", 1, "f1"),
}
OTHERS = {
    "QQP": glue("QQP", 1),
    "QNLI": glue("QNLI", 10),
    "WikiGold": Task("ner", "ner/wikigold/wikigold.conll.txt", None, 10, "f1"),
}
"""To show that a recipe was not tuned to the table alone."""
TASKS = TABLE | OTHERS


def score(data, model, task, seed, settings):
    logging.disable(logging.WARNING)
    files = {"train": data / task.train, "dev": task.dev and data / task.dev}
    usual = {"epochs": task.epochs, "metric": task.metric, "max_len": task.max_len, "seed": seed}
    with tempfile.TemporaryDirectory() as folder:
        return bj.finetune(model, task=task.name, out=folder, **files, **usual | settings).summary[
            task.metric
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TABLE))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--settings", type=json.loads, default={}, help='of finetune, as {"dropout": 0}')
    options = parser.parse_args()

    with ProcessPoolExecutor(options.processes, get_context("spawn")) as pool:
        running = {
            (model, task): [
                pool.submit(score, options.data, model, TASKS[task], seed, options.settings)
                for seed in range(options.seeds)
            ]
            for model in options.models
            for task in options.tasks
        }
        print(f"| Model | {' | '.join(options.tasks)} | Mean |\n{'| --- ' * (len(options.tasks) + 2)}|")
        for model in options.models:
            scores = [[run.result() for run in running[model, task]] for task in options.tasks]
            means = [statistics.mean(of_seed) for of_seed in zip(*scores, strict=True)]
            cells = [
                f"{statistics.mean(seeds):.3f} ({min(seeds):.3f} to {max(seeds):.3f})"
                for seeds in [*scores, means]
            ]
            print(f"| `{model}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
