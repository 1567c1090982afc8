"""Time to a held-out loss: bertjax's recipes against a ModernBERT with as many weights.

    python benchmarks/time_to_loss.py CORPUS --out results
    python benchmarks/time_to_loss.py CORPUS --out results --size mini --minutes 30 --batch-size 32

All train on masked words alone, on rows of 128 tokens of one prepared corpus, one after the other.

ModernBERT (transformers, sparse prediction, 30% masked, fused AdamW) trains for --minutes at each of --rates,
and the best sets the target. Only its steps are timed. Each point of bertjax is a whole command, timed from
its start to its exit with an empty compilation cache. All are scored in transformers, in float32, on the same
held-out rows, with 15% of the tokens replaced by [MASK].
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers

import bertjax as bj
from bertjax.model.sizing import pretraining_parameters

LENGTH, SCORED_ROWS, LOOKS = 128, 1024, 6
PEER = "ModernBERT, along one run"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def tensors(rows, numbers):
    """Token ids, and labels in transformers' form. Padding is under 1% of a row, so there is no mask."""
    inputs, targets = rows.batch(numbers)
    positions, labels, weights = targets["mlm"]
    row, slot = np.nonzero(weights)
    dense = np.full(inputs.token_ids.shape, -100)
    dense[row, positions[row, slot]] = labels[row, slot]
    return [torch.tensor(array, dtype=torch.long, device=DEVICE) for array in (inputs.token_ids, dense)]


@torch.inference_mode()
def held_out_loss(model, corpus):
    rows = bj.Rows(corpus.valid, corpus.tokenizer, bj.RowConfig("mlm", LENGTH, mask_mix=(1, 0, 0)))
    ids, labels = tensors(rows, range(min(SCORED_ROWS, rows.per_epoch)))
    model.eval()
    total = 0
    for some, theirs in zip(ids.split(32), labels.split(32), strict=True):
        hidden = model.base_model(some)[0][theirs >= 0]
        logits = model.cls(hidden) if hasattr(model, "cls") else model.decoder(model.head(hidden))
        total += F.cross_entropy(logits, theirs[theirs >= 0], reduction="sum").item()
    return total / (labels >= 0).sum().item()


def modern_bert(corpus, size):
    shape = bj.model_config(size, vocab_size=len(corpus.tokenizer), pooler=False)
    ids = {f"{name}_token_id": corpus.tokenizer.special_id(name) for name in ("pad", "cls", "sep")}
    # Its feed-forward has three matrices, and it gets the weights that BERT spends on positions.
    spare = shape.max_positions // shape.layers
    config = transformers.ModernBertConfig(
        vocab_size=shape.vocab_size,
        hidden_size=shape.width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        intermediate_size=16 * round((2 * shape.ffn_width + spare) / 3 / 16),
        sparse_prediction=True,
        bos_token_id=None,
        eos_token_id=None,
        **ids,
    )
    torch.manual_seed(0)
    model = transformers.ModernBertForMaskedLM(config).to(DEVICE)
    assert abs(model.num_parameters() / pretraining_parameters(shape) - 1) < 0.02
    return model


def train_peer(corpus, options, rate):
    """[seconds, steps, loss] along the way. The rate warms up, holds for half the time, and falls to 0."""
    model, budget, size = modern_bert(corpus, options.size), 60 * options.minutes, options.peer_batch_size
    matrices, vectors = (
        [p for p in model.parameters() if (p.ndim > 1) == decayed] for decayed in (True, False)
    )
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), eps=1e-6, weight_decay=0.01, fused=True)
    rows = bj.Rows(corpus.train, corpus.tokenizer, bj.RowConfig("mlm", LENGTH, mask_rate=0.3))
    points, spent = [], 0
    for step in itertools.count():
        ids, labels = tensors(rows, range(step * size, (step + 1) * size))
        started = time.perf_counter()
        for group in optimizer.param_groups:
            group["lr"] = rate * min(20 * spent / budget, 1, 2 * (1 - spent / budget))
        with torch.autocast(DEVICE, torch.bfloat16, enabled=options.peer_precision == "bfloat16"):
            loss = model.train()(ids, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), optimizer.zero_grad(), loss.item()
        spent += time.perf_counter() - started
        if spent >= budget * (len(points) + 1) / LOOKS:
            points.append([spent, step + 1, held_out_loss(model, corpus)])
            if len(points) == LOOKS:
                return points


def train_bertjax(corpus, options, recipe, steps):
    run = options.out / f"{options.size}-{recipe}-{steps}"
    if run.exists():
        sys.exit(f"{run} exists, and would only be resumed. Choose another --out.")
    settings = {"size": options.size, "recipe": recipe, "steps": steps, "batch-size": options.batch_size}
    settings |= {"objective": "mlm", "out": run, "eval-every": steps, "eval-rows": options.batch_size}
    flags = [str(word) for name, value in settings.items() for word in (f"--{name}", value)]
    with tempfile.TemporaryDirectory() as scratch:
        started = time.perf_counter()
        command = [sys.executable, "-m", "bertjax", "pretrain", corpus, *flags]
        subprocess.run(command, check=True, capture_output=True, env=os.environ | {"BERTJAX_CACHE": scratch})
        seconds = time.perf_counter() - started
        bj.load(run).export_hf(f"{scratch}/hf")
        model = transformers.BertForMaskedLM.from_pretrained(f"{scratch}/hf").to(DEVICE)
        return [seconds, steps, held_out_loss(model, corpus)]


def plot(curves, target, options):
    import matplotlib.pyplot as plt
    from matplotlib.ticker import LogLocator

    _, axes = plt.subplots(figsize=(6.4, 3.8), layout="constrained")
    for name, points in curves.items():
        seconds, _, losses = np.transpose(points)
        axes.plot(seconds, losses, marker="o", label=name)
    axes.axhline(target, color="grey", linestyle=":")
    axes.set(xscale="log", xlabel="Seconds", ylabel="Held-out loss", title=f"{options.size}: time to loss")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:,.0f}", minor_formatter="")
    axes.legend()
    plt.savefig(options.out / f"time-to-loss-{options.size}.png", dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=bj.Corpus, metavar="CORPUS")
    parser.add_argument("--out", type=Path, required=True, help="for the runs, the points and the plot")
    parser.add_argument("--size", default="tiny")
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 2e-3, 4e-3, 8e-3])
    parser.add_argument("--peer-batch-size", type=int, default=32)
    parser.add_argument("--peer-precision", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--fast", type=int, nargs="*", default=[600, 1200, 2400, 3600], metavar="STEPS")
    parser.add_argument("--paper", type=int, nargs="*", default=[1000, 3000], metavar="STEPS")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    transformers.logging.disable_progress_bar()

    def report(name, point):
        print(f"| {name} | {point[1]:,} | {point[0]:.0f} | {point[2]:.3f} |", flush=True)
        return point

    print("| Training | Steps | Seconds | Loss |\n| --- | --- | --- | --- |")
    tried = []
    for rate in options.rates:
        tried.append(train_peer(options.corpus, options, rate))
        for point in tried[-1]:
            report(f"ModernBERT at {rate:g}", point)
    curves = {PEER: min(tried, key=lambda points: points[-1][2])}
    for recipe in "paper", "fast":
        for steps in getattr(options, recipe):
            point = report(recipe, train_bertjax(options.corpus, options, recipe, steps))
            curves.setdefault(f"{recipe}, whole runs", []).append(point)
    budget, _, target = curves[PEER][-1]
    if times := [seconds for seconds, _, loss in curves.get("fast, whole runs", []) if loss <= target]:
        print(
            f"\nfast reaches {target:.3f} within {min(times):.0f} s: 1/{budget / min(times):.1f} of the time."
        )
    (options.out / f"time-to-loss-{options.size}.json").write_text(json.dumps(curves))
    plot(curves, target, options)


if __name__ == "__main__":
    main()
