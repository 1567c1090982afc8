"""What each part of the fast recipe gives: the held-out loss of runs that lack it, seed by seed.

python benchmarks/recipe_parts.py CORPUS
"""

import argparse
import logging
import tempfile
from dataclasses import replace

import bertjax as bj
from bertjax.config.defaults import RECIPES
from bertjax.config.schema import HeadStart
from bertjax.messages import log

FAST = RECIPES["fast"]
CHANGES = {  # The recipe, and settings.
    "None": (FAST, {}),
    "No attention to neighbours": (replace(FAST, head_start=HeadStart(neighbours=False)), {}),
    "No word vectors": (replace(FAST, head_start=HeadStart(word_vectors=False)), {}),
    "No word frequencies": (replace(FAST, head_start=HeadStart(frequencies=False)), {}),
    "AdamW at 3e-3": (FAST, {"optimizer": "adamw", "lr": 3e-3}),
    "Positions at the full rate": (replace(FAST, defaults=FAST.defaults | {"position_rate": 1}), {}),
    "15% masked": (FAST, {"mask_rate": 0.15}),
    "The whole softmax": (FAST, {"candidates": 0}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", metavar="CORPUS")
    parser.add_argument("--size", default="tiny")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    common = {"size": options.size, "steps": options.steps, "eval_every": options.steps, "eval_rows": 1024}
    common |= {"recipe": "fast", "objective": "mlm", "batch_size": 16}
    log.setLevel(logging.WARNING)
    print("| Change | Loss, by seed | Tokens/s |\n| --- | --- | --- |")
    for name, (method, settings) in CHANGES.items():
        RECIPES["fast"] = method
        results = []
        for seed in range(options.seeds):
            with tempfile.TemporaryDirectory() as out:
                results.append(bj.pretrain(options.corpus, out=out, seed=seed, **common, **settings).summary)
        losses = ", ".join(f"{result['mlm_loss']:.2f}" for result in results)
        speed = sum(result["tokens_per_second"] for result in results) / len(results)
        print(f"| {name} | {losses} | {round(speed, -3):,.0f} |", flush=True)


if __name__ == "__main__":
    main()
