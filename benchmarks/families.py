"""Each family of encoders against transformers (PyTorch), as whole commands at the same precision.

    python benchmarks/families.py DATA                        # tune, embed and lengths
    python benchmarks/families.py DATA tune --families xlm-roberta --scale 4
    python benchmarks/families.py DATA mrpc --seeds 3

DATA and the way of timing are those of finetune.py. `tune` is an epoch on SST-2's texts, and `embed` gives
their vectors. The counts are small, so starting and compiling weigh much: --scale multiplies them. `lengths`
times one local and one global layer of ModernBERT-base's shape, forward and backward, on the same number of
tokens in short rows and in a long one. `mrpc` compares dev accuracy after one epoch, and needs glue/MRPC.
"""

import argparse
import json
import statistics
import tempfile
import timeit
from pathlib import Path
from typing import NamedTuple

from finetune import Job, turn, write_inputs


class Case(NamedTuple):
    model: str
    tuned: int
    embedded: int
    """Both count texts."""
    lr: float = 3e-5
    dropout: float = 0.1


RANDOM_ELECTRA = "ELECTRA-small's shape, with random weights"
CASES = {
    "roberta": Case("distilbert/distilroberta-base", 800, 2000),
    "distilbert": Case("distilbert/distilbert-base-uncased", 800, 2000),
    "electra": Case(RANDOM_ELECTRA, 1600, 4000, lr=1e-4),
    "modernbert": Case("answerdotai/ModernBERT-base", 400, 1000, dropout=0.0),
    "xlm-roberta": Case("FacebookAI/xlm-roberta-base", 400, 1000),
}
CONTENDERS = "bertjax", "transformers"
PRECISIONS = {"tune": "bfloat16", "embed": "float32"}
"""Those that bertjax takes by default on a processor that has bfloat16."""
SHORT, LONG = 512, 5120


def model_folder(name, scratch):
    from huggingface_hub import snapshot_download

    if name != RANDOM_ELECTRA:
        return snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    import transformers

    folder = f"{scratch}/electra"
    transformers.ElectraForPreTraining(transformers.ElectraConfig()).save_pretrained(folder)
    vocabulary = model_folder(CASES["distilbert"].model, scratch)
    transformers.ElectraTokenizer.from_pretrained(vocabulary).save_pretrained(folder)
    return folder


def speeds(kind, options):
    print("\n| Family | Job | Texts | Precision | bertjax | transformers | Lead |\n" + "| --- " * 7 + "|")
    precision = options.precision or PRECISIONS[kind]
    for family in options.families:
        case = CASES[family]
        count = round(options.scale * (case.tuned if kind == "tune" else case.embedded))
        with tempfile.TemporaryDirectory() as folder:
            write_inputs(options.data, Path(folder), "short", count, dev_count=count // 8)
            job = Job(kind, model_folder(case.model, folder), folder, 128, case.lr, dropout=case.dropout)
            ours, theirs = (turn(contender, precision, job)[0] for contender in CONTENDERS)
        times = f"{ours:.0f} s | {theirs:.0f} s | {theirs / ours:.2f}x"
        print(f"| {family} | {kind} | {count:,} | {precision} | {times} |", flush=True)


def layer_seconds(number, length):
    import jax
    import numpy as np
    from flax import nnx

    import bertjax as bj

    config = bj.model_config("base", family="modernbert", ffn_width=1152, layers=4, vocab_size=8)
    layer = bj.Encoder(config, rngs=nnx.Rngs(0)).layers[number]
    x = np.random.default_rng(0).standard_normal((LONG // length, length, config.width), np.float32)
    sequence_ids = np.ones(x.shape[:2], np.int32)
    gradients = jax.jit(jax.grad(lambda layer, x, ids: (layer(x, None, ids, None) ** 2).sum(), (0, 1)))
    # The first call compiles.
    return min(
        timeit.repeat(lambda: jax.block_until_ready(gradients(layer, x, sequence_ids)), number=1, repeat=3)
    )


def lengths():
    print(f"\n| Layer | {LONG // SHORT} rows of {SHORT} | 1 row of {LONG:,} | Ratio |\n" + "| --- " * 4 + "|")
    for name, number in ("local", 1), ("global", 3):
        short, long = (layer_seconds(number, length) for length in (SHORT, LONG))
        print(f"| {name} | {short:.2f} s | {long:.2f} s | {long / short:.2f} |", flush=True)


def mrpc(options):
    print("\n| Contender | Dev accuracy by seed | Mean |\n" + "| --- " * 3 + "|")
    case = CASES["roberta"]
    with tempfile.TemporaryDirectory() as folder:
        for part in "train", "dev":
            lines = (options.data / f"glue/MRPC/{part}.tsv").read_text().rstrip("\n").split("\n")[1:]
            rows = [line.split("\t") for line in lines]
            records = [{"sentence1": row[3], "sentence2": row[4], "label": int(row[0])} for row in rows]
            Path(folder, f"{part}.jsonl").write_text("\n".join(map(json.dumps, records)))
        # One epoch, since of several bertjax would keep the best and transformers the last.
        job = Job("tune", model_folder(case.model, folder), folder, 128, lr=5e-5)
        for contender in CONTENDERS:
            precision = options.precision or PRECISIONS["tune"]
            turns = [turn(contender, precision, job._replace(seed=seed)) for seed in range(options.seeds)]
            scores = [printed["accuracy"] for *_, printed in turns]
            listed = ", ".join(f"{score:.3f}" for score in scores)
            print(f"| {contender} | {listed} | {statistics.mean(scores):.3f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("parts", nargs="*", metavar="PART", default=["tune", "embed", "lengths"])
    parser.add_argument("--families", nargs="+", choices=CASES, default=list(CASES)[:4])
    parser.add_argument("--precision", choices=["float32", "bfloat16"])
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    parts = {
        "tune": lambda: speeds("tune", options),
        "embed": lambda: speeds("embed", options),
        "lengths": lengths,
        "mrpc": lambda: mrpc(options),
    }
    if unknown := set(options.parts) - set(parts):
        parser.error(f"{unknown.pop()} is not one of {', '.join(parts)}")
    for part in options.parts:
        parts[part]()


if __name__ == "__main__":
    main()
