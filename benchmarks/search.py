"""Training an embedder against sentence-transformers' trainer, as whole commands, side by side.

    python benchmarks/search.py DATA                     # squad:tiny and stsb:tiny
    python benchmarks/search.py DATA stsb:minilm --precision bfloat16

DATA holds squad/{train-v1.1-subset,dev-v1.1}.json and glue/STS-B. A case is DATA:MODEL[:PAIRS]. Each side
scores the dev data before and after, trains at length 128 with fused or compiled AdamW, and saves its model.
bertjax also scores after each epoch. The way of timing is that of finetune.py.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from finetune import MODELS, timed


class Case(NamedTuple):
    epochs: int
    batch_size: int
    metric: str


CASES = {"squad": Case(2, 64, "mrr_at_10"), "stsb": Case(4, 32, "spearman")}
MAX_LEN = 128


def records(data, name, part):
    if name == "stsb":
        lines = (data / f"glue/STS-B/{part}.tsv").read_text().rstrip("\n").split("\n")[1:]
        rows = [line.split("\t") for line in lines]
        return [{"sentence1": row[7], "sentence2": row[8], "score": float(row[9]) / 5} for row in rows]
    file = {"train": "train-v1.1-subset", "dev": "dev-v1.1"}[part]
    articles = json.loads((data / f"squad/{file}.json").read_text())["data"]
    paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
    return [{"query": qa["question"], "passage": p["context"]} for p in paragraphs for qa in p["qas"]]


def peer(name, model, lr, precision, folder, out):
    import datasets
    import sentence_transformers as st
    import torch
    from sentence_transformers.sentence_transformer import evaluation, losses

    case, embedder = CASES[name], st.SentenceTransformer(model)
    embedder.max_seq_length = MAX_LEN
    train, dev = (json.loads(Path(folder, f"{part}.json").read_text()) for part in ("train", "dev"))
    if name == "stsb":
        evaluator = evaluation.EmbeddingSimilarityEvaluator(*zip(*map(dict.values, dev), strict=True))
        loss, sampler, key = losses.CosineSimilarityLoss(embedder), "batch_sampler", "spearman_cosine"
    else:
        right = {}
        for pair in dev:
            right.setdefault(pair["query"], set()).add(pair["passage"])
        queries, passages = ({pair[side]: pair[side] for pair in dev} for side in ("query", "passage"))
        evaluator = evaluation.InformationRetrievalEvaluator(queries, passages, right)
        loss, sampler, key = losses.MultipleNegativesRankingLoss(embedder), "no_duplicates", "cosine_mrr@10"
    arguments = st.SentenceTransformerTrainingArguments(
        out,
        num_train_epochs=case.epochs,
        per_device_train_batch_size=case.batch_size,
        learning_rate=float(lr),
        warmup_steps=0.1,
        weight_decay=0.01,
        optim="adamw_torch_fused",
        bf16=precision == "bfloat16",
        use_cpu=not torch.cuda.is_available(),
        batch_sampler=sampler,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
    )
    before = evaluator(embedder)[key]
    st.SentenceTransformerTrainer(embedder, arguments, datasets.Dataset.from_list(train), loss=loss).train()
    after = evaluator(embedder)[key]
    embedder.save(out, create_model_card=False)
    print(json.dumps({f"start_{case.metric}": before, case.metric: after}))


def compare(spelt, options):
    from huggingface_hub import snapshot_download

    name, size, *count = spelt.split(":")
    case, (model, lr) = CASES[name], MODELS[size]
    model = snapshot_download(model, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
    with tempfile.TemporaryDirectory() as folder:
        for part in "train", "dev":
            chosen = records(options.data, name, part)[: int(count[0]) if count else None]
            Path(folder, f"{part}.json").write_text(json.dumps(chosen))
        ours = ["-m", "bertjax", "finetune", model, "--task", "embed", "--lr", lr, "--max-len", MAX_LEN]
        ours += ["--train", f"{folder}/train.json", "--dev", f"{folder}/dev.json", "--keep-overlap"]
        ours += ["--dropout", 0.1]  # As the peer has, from config.json.
        ours += ["--epochs", case.epochs, "--batch-size", case.batch_size, "--precision", options.precision]
        commands = {
            "bertjax": [*ours, "--json", "--out"],
            "sentence-transformers": [__file__, "--peer", name, model, lr, options.precision, folder],
        }
        own_seconds = None
        for contender, command in commands.items():
            with tempfile.TemporaryDirectory() as scratch:
                seconds, peak, scores = timed([*command, f"{scratch}/out"], scratch)
            own_seconds = own_seconds or seconds
            print(
                f"| {spelt} | {contender} | {scores[f'start_{case.metric}']:.3f} | {scores[case.metric]:.3f} "
                f"| {seconds:.0f} | {seconds / own_seconds:.2f}x | {peak:,.0f} |",
                flush=True,
            )


def main():
    if sys.argv[1:2] == ["--peer"]:
        return peer(*sys.argv[2:])
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("cases", nargs="*", metavar="CASE", default=["squad:tiny", "stsb:tiny"])
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    options = parser.parse_args()
    print("| Case | Contender | Before | After | Seconds | Lead | Peak MB |\n" + "| --- " * 7 + "|")
    for case in options.cases:
        compare(case, options)


if __name__ == "__main__":
    main()
