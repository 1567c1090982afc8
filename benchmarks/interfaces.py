"""Each way to use a model against transformers: from the command line and from Python, cold and warm.

    python benchmarks/interfaces.py SST-2/train.tsv
    python benchmarks/interfaces.py SST-2/train.tsv predict:1 --model google-bert/bert-base-uncased

A case is JOB:TEXTS. A cold process has an empty compilation cache, and a warm one has that of the cold one.
Processes are timed from start to exit. The last columns are the median of further calls in one process.

transformers is called directly, without a pipeline's overhead, on batches of 64 texts sorted by length. Its
process is the same for the command line and for Python. Both compute in float32.
"""

import argparse
import csv
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SMALL_JOBS = "load", "export", "fill_mask", "predict", "embed", "evaluate", "finetune", "pretrain"
CASES = [*(f"{job}:1" for job in SMALL_JOBS), *(f"{job}:100000" for job in ("predict", "embed", "evaluate"))]
EXACT = {"precision": "float32"}
MASKED = "the treaty was [MASK] in 1919."


def ours(job, folder, new):
    """A function that does the job, with its model loaded."""
    import bertjax as bj

    bert = bj.load(model := folder / ("pretrained" if job in ("fill_mask", "pretrain") else "classifier"))
    texts, table = (folder / "texts.txt").read_text().splitlines(), folder / "table.csv"
    return {
        "load": lambda: bj.load(model),
        "export": lambda: bert.export_hf(new()),
        "fill_mask": lambda: bert.fill_mask(MASKED),
        "predict": lambda: bert.predict(texts),
        "embed": lambda: bert.embed(texts),
        "evaluate": lambda: bj.evaluate(bert, table),
        "finetune": lambda: bj.finetune(
            bert,
            task="classify",
            train=folder / "step.csv",
            dev=table,
            epochs=1,
            keep_overlap=True,
            out=new(),
            **EXACT,
        ),
        "pretrain": lambda: bj.pretrain(
            folder / "corpus", init=bert, steps=1, eval_rows=1, out=new(), **EXACT
        ),
    }[job]


def command(job, folder, out):
    model, texts, table = folder / "classifier", folder / "texts.txt", folder / "table.csv"
    exact = "--precision", "float32"
    tune = (
        "--task",
        "classify",
        "--train",
        folder / "step.csv",
        "--dev",
        table,
        "--epochs",
        1,
        "--keep-overlap",
        *exact,
    )
    more = "--init", folder / "pretrained", "--steps", 1, "--eval-rows", 1, *exact
    return {
        "export": ("export", model, "--out", out),
        "fill_mask": ("fill-mask", folder / "pretrained", MASKED),
        "predict": ("predict", model, texts),
        "embed": ("embed", model, texts, "--out", f"{out}.npy"),
        "evaluate": ("evaluate", model, table),
        "finetune": ("finetune", model, *tune, "--out", out),
        "pretrain": ("pretrain", folder / "corpus", *more, "--out", out),
    }.get(job)


def theirs(job, folder, new):
    import torch
    from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer

    def load():
        words = job in ("fill_mask", "pretrain")
        kind = AutoModelForMaskedLM if words else AutoModelForSequenceClassification
        path = folder / ("pretrained" if words else "classifier")
        return kind.from_pretrained(path), AutoTokenizer.from_pretrained(path)

    (model, tokenizer), texts = load(), (folder / "texts.txt").read_text().splitlines()

    @torch.inference_mode()
    def over(texts, function):
        order = torch.tensor([len(text) for text in texts]).argsort()
        batches = ([texts[n] for n in some.tolist()] for some in order.split(64))
        results = [function(tokenizer(batch, padding=True, return_tensors="pt")) for batch in batches]
        return torch.cat(results)[order.argsort()]

    def mean(batch):
        mask = batch["attention_mask"][..., None]
        return (model.base_model(**batch)[0] * mask).sum(1) / mask.sum(1)

    def guesses(batch):
        return model(**batch).logits[batch["input_ids"] == tokenizer.mask_token_id].softmax(-1).topk(5)[1]

    def read(name):
        texts, labels = zip(*list(csv.reader((folder / name).open()))[1:], strict=True)
        return list(texts), torch.tensor([int(label) for label in labels])

    def evaluate():
        texts, labels = read("table.csv")
        return (over(texts, lambda batch: model(**batch).logits).argmax(1) == labels).float().mean()

    def export():
        model.save_pretrained(out := new()), tokenizer.save_pretrained(out)

    def train(**batch):
        model.train()(**batch).loss.backward()
        torch.optim.AdamW(model.parameters(), fused=True).step()
        model.eval(), export()

    def finetune():
        texts, labels = read("step.csv")
        train(**tokenizer(texts, padding=True, return_tensors="pt"), labels=labels), evaluate()

    def pretrain():
        ids = torch.randint(model.config.vocab_size, (32, 128))
        train(input_ids=ids, labels=ids.where(torch.rand(ids.shape) < 0.15, -100))

    return {
        "fill_mask": lambda: tokenizer.convert_ids_to_tokens(over([MASKED], guesses)[0]),
        "predict": lambda: over(texts, lambda batch: model(**batch).logits.softmax(-1)).tolist(),
        "embed": lambda: over(texts, mean).numpy(),
    }.get(job) or {job.__name__: job for job in (load, export, evaluate, finetune, pretrain)}[job]


def work(contender, job, folder, seconds):
    """Does the job, then again for `seconds`. Prints the median of those calls."""
    with tempfile.TemporaryDirectory() as scratch:
        names = (f"{scratch}/{n}" for n in itertools.count())
        call, times = {"ours": ours, "theirs": theirs}[contender](job, Path(folder), lambda: next(names)), []
        if job != "load":
            call()
        while sum(times) < float(seconds):
            started = time.perf_counter()
            call()
            times.append(time.perf_counter() - started)
    print(statistics.median(times or [0]))


def timed(cache, *arguments):
    started, variables = time.perf_counter(), os.environ | {"BERTJAX_CACHE": str(cache)}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, env=variables
    )
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - started, done.stdout


def write_inputs(folder, rows, count):
    rows = list(itertools.islice(itertools.cycle(rows), max(count, 32)))
    (folder / "texts.txt").write_text("".join(f"{text}\n" for text, _ in rows[:count]))
    for name, size in ("table.csv", count), ("step.csv", 32):
        with (folder / name).open("w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *rows[:size]])


def compare(job, count, folder):
    with tempfile.TemporaryDirectory() as scratch:
        script, cells = (__file__, "--work"), []
        for turn in "cold", "warm":
            line = command(job, folder, f"{scratch}/{turn}")
            cells.append(line and timed(f"{scratch}/a", "-m", "bertjax", *line)[0])
        cells += [timed(f"{scratch}/b", *script, side, job, folder, 0)[0] for side in ("ours", "theirs")]
        cells = [f"{cell:.1f}" if cell else "" for cell in cells]
        for side in "ours", "theirs":
            again = count < 1000 and float(timed(f"{scratch}/b", *script, side, job, folder, 1)[1])
            cells.append(f"{1000 * again:,.{2 * (again < 0.01)}f}" if again else "")
    print(f"| `{job}` | {count:,} | {' | '.join(cells)} |", flush=True)


def main():
    if sys.argv[1:2] == ["--work"]:
        return work(*sys.argv[2:])
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", type=Path, help="texts and labels 0 or 1, with a tab between and a header")
    parser.add_argument("cases", nargs="*", metavar="CASE", default=CASES)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    options = parser.parse_args()
    import bertjax as bj

    rows = [line.split("\t") for line in options.table.read_text().splitlines()[1:]]
    with tempfile.TemporaryDirectory() as name:
        folder, bert = Path(name), bj.load(options.model)
        write_inputs(folder, rows, 1)
        bert.export_hf(folder / "pretrained")
        bj.prepare("demo:", tokenizer=bert.tokenizer, out=folder / "corpus")
        data = dict.fromkeys(["train", "dev"], folder / "step.csv")
        bj.finetune(bert, task="classify", epochs=1, keep_overlap=True, out=folder / "run", **data).export_hf(
            folder / "classifier"
        )
        seconds = statistics.median(timed(folder, "-m", "bertjax", "--help")[0] for _ in range(5))
        print(f"bertjax --help takes {seconds:.2f} s.\n")
        print(
            "| Job | Texts | Command, cold | Warm | Python, cold | transformers | Call, ms | transformers |"
        )
        print("| --- " * 8 + "|")
        for job, count in (case.split(":") for case in options.cases):
            write_inputs(folder, rows, int(count))
            compare(job, int(count), folder)


if __name__ == "__main__":
    main()
