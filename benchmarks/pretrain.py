"""bertjax against transformers (PyTorch), side by side on whatever device is present.

    python benchmarks/pretrain.py                      # tiny:32 mini:32 base:8 on a CPU
    python benchmarks/pretrain.py base:256 --seq-len 512

Each contender trains from random weights in a process of its own, on the same rows of the built-in corpus,
with the same dropout, clipping and AdamW. transformers gets each advantage that it can use: ready-made rows
with no padding and no mask, fused AdamW, and the faster of two precisions. bertjax builds rows as it goes.
"""

import argparse
import itertools
import json
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it runs from a bare checkout.

import bertjax as bj
from bertjax.data.corpus.prepared import Split
from bertjax.data.sources.demo import demo_text
from bertjax.model.sizing import training_flops
from bertjax.tokenization.vocabulary import train_tokenizer

VOCAB_SIZE = 30_522
WARM_UP_STEPS = 2
CONTENDERS = {
    "bertjax": "bertjax",
    "shipped": "transformers as shipped",
    "sparse": "transformers, masked logits only",
    "compiled": "the same, under torch.compile",
}


def save_text(folder, vocabulary):
    try:
        tokenizer = bj.Tokenizer.load(vocabulary)
    except bj.UsageError:
        print(f"{vocabulary} is out of reach: training a vocabulary, padded to {VOCAB_SIZE:,}.")
        tokenizer = train_tokenizer(Counter(demo_text().split()), VOCAB_SIZE)
    # Not `prepare`, so that a machine with only JAX and PyTorch needs no sentence splitter.
    documents = [
        tokenizer.encode(re.split(r"(?<=\.)\s", paragraph)) for paragraph in demo_text().split("\n\n")
    ]
    sentences = [sentence for document in documents for sentence in document]
    borders = np.cumsum([0, *map(len, documents)])
    np.savez(
        folder / "text.npz",
        tokens=np.concatenate(sentences),
        sentences=np.cumsum([0, *map(len, sentences)]),
        documents=np.stack([borders[:-1], borders[1:]], axis=1),
    )
    tokenizer.save(folder)


def load_rows(job):
    split = Split(**np.load(Path(job["folder"]) / "text.npz"))
    return bj.Rows(split, bj.Tokenizer.load(job["folder"]), bj.RowConfig(seq_len=job["seq_len"]))


def timed(steps, seconds):
    """Tokens a second. `steps` yields each step's tokens, on the device: reading them waits for the step."""
    for _ in range(WARM_UP_STEPS):
        int(next(steps))
    tokens, started = [], time.perf_counter()
    while len(tokens) < 3 or time.perf_counter() - started < seconds:
        tokens.append(next(steps))
    int(tokens[-1])
    elapsed = time.perf_counter() - started
    return sum(map(int, tokens)) / elapsed


def run_bertjax(job):
    from bertjax.system import runtime

    runtime.set_up()
    import jax

    from bertjax.config.recipes import Phase
    from bertjax.config.settings import RunSettings
    from bertjax.model.network import abstract_network, random_weights
    from bertjax.objectives.catalog import work_of
    from bertjax.objectives.job import Pretraining
    from bertjax.training.shared_work import SharedWork
    from bertjax.workflows.devices import arrange, trainer_for

    rows = load_rows(job)
    model = bj.model_config(job["size"], vocab_size=VOCAB_SIZE, attention_dropout=job["attention_dropout"])
    execution = arrange(
        work_of(model, Phase(range(1), rows.config, job["batch"])), RunSettings(), shared := SharedWork()
    )
    print(f"bertjax, {job['size']}: {execution}", file=sys.stderr)
    trainer = trainer_for(
        execution, Pretraining(rows, job["batch"]), abstract_network(model, ["mlm", "nsp"]), shared, None
    )
    network, optimizer = trainer.program.network, bj.make_optimizer(bj.OptimizerConfig())
    steps = trainer.steps(trainer.start(random_weights(network, 0), optimizer), optimizer, 0, range(10**6))
    return {
        "rate": timed((step.scalars["tokens"] for step in steps), job["seconds"]),
        "flops": execution.work.row_flops,
        "peak": (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
        "precision": np.dtype(network.encoder.dtype).name,
    }


def run_transformers(job):
    import torch
    import torch.nn.functional as F
    from transformers import BertConfig, BertForPreTraining

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")
    rows, shape = load_rows(job), bj.model_config(job["size"], vocab_size=VOCAB_SIZE)
    config = BertConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=shape.width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        intermediate_size=shape.ffn_width,
        attention_probs_dropout_prob=job["attention_dropout"],
    )
    model = BertForPreTraining(config).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, eps=1e-6, weight_decay=0.01, fused=True)

    def tensors(step):
        inputs, targets = rows.batch(range(step * job["batch"], (step + 1) * job["batch"]))
        row, slot = np.nonzero(targets["mlm"].weights)
        masked = row * job["seq_len"] + targets["mlm"].positions[row, slot]
        labels = np.full(inputs.token_ids.size, -100)
        labels[masked] = targets["mlm"].labels[row, slot]
        arrays = inputs.token_ids, inputs.type_ids, labels, masked, targets["nsp"].labels[:, 0]
        return [torch.tensor(array, dtype=torch.long, device=device) for array in arrays]

    def shipped(ids, types, labels, masked, is_random):
        return model(ids, token_type_ids=types, labels=labels, next_sentence_label=is_random).loss

    def sparse(ids, types, labels, masked, is_random):
        output = model.bert(ids, token_type_ids=types)
        words, pairs = model.cls(output.last_hidden_state.flatten(0, 1)[masked], output.pooler_output)
        return F.cross_entropy(words, labels[masked]) + F.cross_entropy(pairs, is_random)

    loss = shipped if job["contender"] == "shipped" else sparse
    if job["contender"] == "compiled":
        model.bert.compile()
    batches = [tensors(step) for step in range(WARM_UP_STEPS)]

    def steps():
        while True:
            for batch in batches:
                with torch.autocast(device, torch.bfloat16, enabled=job["precision"] == "bfloat16"):
                    value = loss(*batch)
                value.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                yield torch.full((), batch[0].numel(), device=device)

    predicted = job["seq_len"] if loss is shipped else len(batches[0][3]) / job["batch"]
    return {
        "rate": timed(steps(), job["seconds"]),
        "flops": training_flops(shape, job["seq_len"], predicted, job["seq_len"]),
        "peak": torch.cuda.max_memory_allocated() if device == "cuda" else None,
        "precision": job["precision"],
    }


def run_matmul(job):
    """The best rate of one large product, over a few shapes and precisions."""
    from bertjax.system import runtime

    runtime.set_up()
    import jax
    import jax.numpy as jnp

    cpu, best = jax.default_backend() == "cpu", 0
    shapes = [(1024, 768, 3072), (4096, 1024, 1024)] if cpu else [(16_384, 8192, 8192)]
    types = [("float32", "float32"), ("bfloat16", "float32"), ("bfloat16", "bfloat16")]
    for (m, k, n), (operands, result) in itertools.product(shapes, types):
        a, b = (jax.random.normal(jax.random.key(0), shape, operands) for shape in [(m, k), (k, n)])
        product = jax.jit(lambda a, b, result=result: jnp.dot(a, b, preferred_element_type=result))
        with runtime.reusing_memory():
            for _ in range(20):
                started = time.perf_counter()
                jax.block_until_ready([product(a, b) for _ in range(3)])
                best = max(best, 3 * 2 * m * k * n / (time.perf_counter() - started))
    hardware = runtime.hardware()
    return {"flops": best, "devices": str(hardware), "cpu": cpu, "makers": hardware.peak_flops}


def run_batches(job):
    rows, tokens, started = load_rows(job), 0, time.process_time()
    for step in range(200):
        tokens += np.count_nonzero(rows.batch(range(256 * step, 256 * (step + 1))).inputs.sequence_ids)
    return {"rate": tokens / (time.process_time() - started)}


def work(job):
    runners = {"bertjax": run_bertjax, "matmul": run_matmul, "batches": run_batches}
    result = runners.get(job["contender"], run_transformers)(job)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps(result | {"peak": result.get("peak") or resident}))


def in_own_process(**job):
    one_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    command = [sys.executable, __file__, "--job", json.dumps(job)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=os.environ | one_gpu).stdout
    return json.loads(output.splitlines()[-1])


def compare(job, contenders, rounds):
    """Contenders take turns, so that a slow spell of the machine falls on all of them."""
    precisions = {name: ["auto"] if name == "bertjax" else ["bfloat16", "float32"] for name in contenders}
    results = {name: [] for name in contenders}
    limit = 0
    for _ in range(rounds):
        machine = in_own_process(contender="matmul")
        limit = max(limit, machine["flops"])
        for name in contenders:
            tried = [
                in_own_process(**job, contender=name, precision=precision) for precision in precisions[name]
            ]
            results[name].append(max(tried, key=lambda result: result["rate"]))
            precisions[name] = [results[name][-1]["precision"]]
    rates = {name: [result["rate"] for result in results[name]] for name in contenders}
    for name in contenders:
        rate, last = statistics.median(rates[name]), results[name][-1]
        flops = rate / job["seq_len"] * last["flops"]
        mfu = f" {flops / machine['makers']:.0%} |" if machine["makers"] else ""
        print(
            f"| {job['size']}, {job['batch']} | {CONTENDERS[name]} | {last['precision']} "
            f"| {rate:,.0f} ({min(rates[name]):,.0f} to {max(rates[name]):,.0f}) "
            f"| {statistics.median(rates['bertjax']) / rate:.2f}x "
            f"| {max(result['peak'] for result in results[name]) / 1e6:,.0f} "
            f"| {flops / limit:.0%} of {limit / 1e9:,.0f} |{mfu}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="SIZE:BATCH")
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument("--attention-dropout", type=float, default=0.1, help="0 lets attention be fused")
    parser.add_argument("--seconds", type=float, default=8, help="of timed steps in each turn")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", nargs="*", choices=list(CONTENDERS)[1:], default=["shipped", "sparse"])
    parser.add_argument("--vocabulary", default="google-bert/bert-base-uncased")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        return work(json.loads(options.job))

    with tempfile.TemporaryDirectory() as folder:
        save_text(Path(folder), options.vocabulary)
        job = {"folder": folder, "seq_len": options.seq_len, "seconds": options.seconds}
        job["attention_dropout"] = options.attention_dropout
        machine = in_own_process(contender="matmul")
        batches = in_own_process(**job, contender="batches")["rate"]
        print(f"{machine['devices']}, {os.cpu_count()} cores.")
        print(f"One core builds {batches:,.0f} tokens/s of batches.\n")
        header = "| Size, batch | Contender | Precision | Tokens/s | Lead | Peak MB | Of matmul GFLOP/s |"
        header += " MFU |" * bool(machine["makers"])
        print(header, "| --- " * (header.count("|") - 1) + "|", sep="\n")
        usual = ["tiny:32", "mini:32", "base:8"] if machine["cpu"] else ["mini:256", "base:256"]
        for size, batch in (case.split(":") for case in options.cases or usual):
            case = job | {"size": size, "batch": int(batch)}
            compare(case, ["bertjax", *options.peers], options.rounds)


if __name__ == "__main__":
    main()
