"""Japanese from raw text to three tasks, against the same model without pretraining.

    python benchmarks/japanese.py DATA --out results [--mecab]

DATA holds pretrain/ja-wikipedia/{train,valid}.txt.gz, pretrain/ja-aozora/{train,valid}, ja/jsts-v1.3,
ner/ja-wikipedia/ner.json and ja/jaquad/{train,dev}.
"""

import argparse
import gzip
import logging
import time
from pathlib import Path

import bertjax as bj
from bertjax.messages import log


def tasks(data):
    """The score to report, and the settings. The NER set has no split, so a tenth is held out."""
    jsts, jaquad = data / "ja/jsts-v1.3", data / "ja/jaquad"
    return {
        "JSTS": (
            "pearson",
            {"task": "regress", "train": jsts / "train*", "dev": jsts / "valid*", "epochs": 2},
        ),
        "NER": ("f1", {"task": "ner", "train": data / "ner/ja-wikipedia/ner.json", "epochs": 4, "lr": 1e-3}),
        "JaQuAD": (
            "f1",
            {"task": "squad", "train": jaquad / "train", "dev": jaquad / "dev", "epochs": 1, "max_len": 128},
        ),
    }


def prepare(text, options):
    def sources(part):
        # The novels have another encoding than Wikipedia, so they come as strings.
        files = sorted((text / "ja-aozora" / part).iterdir())
        novels = (gzip.decompress(file.read_bytes()).decode("shift_jis") for file in files)
        return [text / f"ja-wikipedia/{part}.txt.gz", novels]

    settings = {"out": options.out / "corpus", "vocab_size": options.vocab_size, "mecab": options.mecab}
    corpus = bj.prepare(sources("train"), valid=sources("valid"), **settings)
    print(
        "{tokens:,} tokens; {valid_unknown_rate:.3%} of held-out ones are [UNK].".format_map(corpus.summary)
    )
    return corpus


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--mecab", action="store_true")
    parser.add_argument("--vocab-size", type=int, default=8192)
    parser.add_argument("--steps", type=int, default=5000)
    options = parser.parse_args()
    log.setLevel(logging.ERROR)
    corpus, started = prepare(options.data / "pretrain", options), time.perf_counter()
    fast = bj.pretrain(corpus, out=options.out / "fast", recipe="fast", steps=options.steps, batch_size=16)
    print(f"Pretrained in {time.perf_counter() - started:.0f} s: mlm_loss {fast.summary['mlm_loss']:.2f}.\n")
    random = bj.pretrain(corpus, out=options.out / "random", steps=1, lr=1e-12, eval_rows=1)
    print("| Task | Score | Pretrained | Random weights |\n| --- | --- | --- | --- |")
    for name, (score, settings) in tasks(options.data).items():
        results = (
            bj.finetune(model, out=options.out / f"{name}-{n}", **settings).summary[score]
            for n, model in enumerate([fast, random])
        )
        print(f"| {name} | `{score}` | {' | '.join(f'{result:.3f}' for result in results)} |", flush=True)


if __name__ == "__main__":
    main()
