"""Fine-tuning and embedding against transformers (PyTorch), as whole commands, side by side.

    python benchmarks/finetune.py DATA                   # every case
    python benchmarks/finetune.py DATA tune:tiny:short embed:minilm:mixed:20000

DATA holds glue/SST-2/{train,dev}.tsv and squad/dev-v1.1.json. A case is JOB:MODEL:TEXTS[:COUNT]. Short texts
are SST-2's, long ones are SQuAD's passages, and in a mix one text in ten is long.

Each turn is a new process with an empty compilation cache, timed from its start to its exit. `tune` trains
for one epoch, scores the dev set and saves the model. transformers pads each batch only to its longest text,
sorts by length where order does not matter, has fused AdamW, and runs in each of --precisions.
"""

import argparse
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

MODELS = {
    "tiny": ("google/bert_uncased_L-2_H-128_A-2", 3e-4),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", 7e-5),
    "base": ("google-bert/bert-base-uncased", 3e-5),
}
CASES = [
    *("tune:tiny:short", "tune:tiny:long:4000", "tune:tiny:mixed:8000", "tune:base:short:4000"),
    *("embed:minilm:short:20000", "embed:minilm:long:1500", "embed:minilm:mixed:10000"),
]
BATCH_SIZE = 32
MAX_LEN = {"tune": 128, "embed": 256}


class Job(NamedTuple):
    """What both contenders are asked to do, on the files that `write_inputs` has put in `folder`."""

    kind: str
    model: str
    folder: str
    max_len: int
    lr: float = 0.0
    seed: int = 0
    dropout: float = 0.1
    """As the model's config.json has it, which is what transformers uses."""


def examples(data, kind, count, part="train"):
    rng = random.Random(part)
    rows = (data / f"glue/SST-2/{part}.tsv").read_text().splitlines()[1:]
    short = [row.split("\t") for row in rng.sample(rows, len(rows))]
    articles = json.loads((data / "squad/dev-v1.1.json").read_text())["data"]
    passages = [
        (" ".join(p["context"].split()), str(n % 2)) for n, a in enumerate(articles) for p in a["paragraphs"]
    ]
    share = {"short": 0, "mixed": 0.1, "long": 1}[kind]
    return [rng.choice(passages) if rng.random() < share else text for text in short[:count]]


def write_inputs(data, folder, kind, count, dev_count=None):
    for part, limit in ("train", count), ("dev", dev_count):
        rows = [
            json.dumps({"text": text, "label": int(label)})
            for text, label in examples(data, kind, limit, part)
        ]
        (folder / f"{part}.jsonl").write_text("\n".join(rows))
    (folder / "texts.txt").write_text("".join(f"{text}\n" for text, _ in examples(data, kind, count)))


def peer(job, precision, out):
    import numpy as np
    import torch
    import transformers

    torch.manual_seed(job.seed)
    model, folder = job.model, Path(job.folder)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer, rounded = transformers.AutoTokenizer.from_pretrained(model), precision == "bfloat16"

    def batches(texts, order):
        ids = tokenizer(texts, truncation=True, max_length=job.max_len)["input_ids"]
        order = order or sorted(range(len(ids)), key=lambda number: -len(ids[number]))
        for first in range(0, len(order), BATCH_SIZE):
            chosen = order[first : first + BATCH_SIZE]
            yield (
                chosen,
                tokenizer.pad({"input_ids": [ids[number] for number in chosen]}, return_tensors="pt").to(
                    device
                ),
            )

    if job.kind == "embed":
        encoder = transformers.AutoModel.from_pretrained(model, dtype=getattr(torch, precision)).to(device)
        texts = (folder / "texts.txt").read_text().splitlines()
        vectors = np.empty((len(texts), encoder.config.hidden_size), np.float32)
        with torch.inference_mode():
            for chosen, batch in batches(texts, None):
                mask = batch["attention_mask"][..., None]
                vectors[chosen] = ((encoder(**batch)[0].float() * mask).sum(1) / mask.sum(1)).cpu().numpy()
        return np.save(out, vectors)

    def read(part):
        rows = [json.loads(line) for line in (folder / f"{part}.jsonl").read_text().splitlines()]
        texts = [row["text"] if "text" in row else (row["sentence1"], row["sentence2"]) for row in rows]
        return texts, torch.tensor([row["label"] for row in rows], device=device)

    network = transformers.AutoModelForSequenceClassification.from_pretrained(model).to(device).train()
    texts, labels = read("train")
    steps = math.ceil(len(texts) / BATCH_SIZE)
    optimizer = torch.optim.AdamW(network.parameters(), job.lr, eps=1e-6, weight_decay=0.01, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    for chosen, batch in batches(texts, torch.randperm(len(texts)).tolist()):
        with torch.autocast(device, torch.bfloat16, enabled=rounded):
            loss = network(**batch, labels=labels[chosen]).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    texts, labels = read("dev")
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16, enabled=rounded):
        network.eval()
        right = sum(
            (network(**batch).logits.argmax(1) == labels[n]).sum() for n, batch in batches(texts, None)
        )
    network.save_pretrained(out)
    print(json.dumps({"accuracy": right.item() / len(texts)}))


def timed(command, scratch):
    """Seconds, peak megabytes and the printed result of one process."""
    environment = os.environ | {"BERTJAX_CACHE": f"{scratch}/cache"}
    with open(f"{scratch}/stdout", "w+") as out, open(f"{scratch}/stderr", "w+") as log:
        started = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *map(str, command)], stdout=out, stderr=log, env=environment
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    if status:
        sys.exit(Path(log.name).read_text())
    last_line = Path(out.name).read_text().strip().rpartition("\n")[2]
    return seconds, usage.ru_maxrss / 1024, json.loads(last_line or "{}")


def turn(contender, precision, job):
    with tempfile.TemporaryDirectory() as scratch:
        out = f"{scratch}/out.npy" if job.kind == "embed" else f"{scratch}/out"
        if contender == "transformers":
            return timed([__file__, "--peer", json.dumps(job), precision, out], scratch)
        if job.kind == "embed":
            command = ["embed", job.model, f"{job.folder}/texts.txt", "--plain"]
        else:
            command = ["finetune", job.model, "--task", "classify", "--epochs", 1, "--lr", job.lr]
            command += ["--train", f"{job.folder}/train.jsonl", "--dev", f"{job.folder}/dev.jsonl"]
            command += ["--dropout", job.dropout, "--attention-dropout", job.dropout, "--seed", job.seed]
        flags = ["--max-len", job.max_len, "--precision", precision, "--out", out, "--json"]
        return timed(["-m", "bertjax", *command, *flags], scratch)


def compare(case, data, rounds, precisions):
    from huggingface_hub import snapshot_download

    job, size, kind, *count = case.split(":")
    name, lr = MODELS[size]
    model = snapshot_download(name, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
    ours = precisions if job == "embed" else ["auto"]
    contenders = [("bertjax", variant) for variant in ours] + [
        ("transformers", precision) for precision in precisions
    ]
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(data, Path(folder), kind, int(count[0]) if count else None)
        # Contenders take turns, so that a slow spell of the machine falls on all of them.
        asked = Job(job, model, folder, MAX_LEN[job], lr)
        turns = [{contender: turn(*contender, asked) for contender in contenders} for _ in range(rounds)]
    medians = {
        contender: statistics.median(result[contender][0] for result in turns) for contender in contenders
    }
    for contender, precision in contenders:
        # Embedding is compared at equal precision, which decides how exact the vectors are.
        lead = medians[contender, precision] / medians["bertjax", precision if job == "embed" else "auto"]
        seconds, peaks, printed = zip(*(result[contender, precision] for result in turns), strict=True)
        accuracy = printed[0].get("accuracy")
        times = ", ".join(f"{second:.0f}" for second in seconds)
        print(
            f"| {case} | {contender} | {precision} | {times} | {lead:.2f}x "
            f"| {max(peaks):,.0f} | {'' if accuracy is None else f'{accuracy:.3f}'} |",
            flush=True,
        )


def main():
    if sys.argv[1:2] == ["--peer"]:
        return peer(Job(*json.loads(sys.argv[2])), *sys.argv[3:])
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("cases", nargs="*", metavar="CASE", default=CASES)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--precisions", nargs="+", default=["float32", "bfloat16"])
    options = parser.parse_args()
    print("| Case | Contender | Precision | Seconds | Lead | Peak MB | Dev accuracy |")
    print("| --- " * 7 + "|")
    for case in options.cases:
        compare(case, options.data, options.rounds, options.precisions)


if __name__ == "__main__":
    main()
