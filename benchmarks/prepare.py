"""Time and memory of `bertjax prepare`, beside a fast transformers tokenizer on the same text and cores.

    python benchmarks/prepare.py WIKIEXTRACTOR_FOLDER --megabytes 100 1000

The text is the folder's articles, repeated up to each size in one JSON Lines file. So that the repeats are
neither dropped nor easier than new text, each copy of an article has its paragraphs in a new order and a
numbered heading, and each word that occurs only once in the folder is spelt anew.

bertjax's times are whole commands, which also read the file, find sentences, drop duplicates and write the
corpus. transformers' time is that of its calls alone, on batches of paragraphs, with nothing kept.
Memory is the peak of the sum over all processes.
"""

import argparse
import itertools
import json
import random
import re
import string
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import transformers

from bertjax.config.settings import PrepareSettings
from bertjax.data.sources.finding import find_sources
from bertjax.data.text.documents import Tally, read_passages

MODEL = "google-bert/bert-base-uncased"


def articles_in(folder):
    sources = find_sources([folder], "utf-8").sources
    passages = (
        passage for source in sources for passage in read_passages(source, PrepareSettings(), Tally())
    )
    return [list(group) for is_text, group in itertools.groupby(passages, bool) if is_text]


def write_text(articles, path, size):
    counts = Counter(
        word for article in articles for paragraph in article for word in re.findall(r"\w+", paragraph)
    )

    def marked(found):
        return found[0] + "\0" * (counts[found[0]] == 1 and found[0].isalpha())

    articles = [[re.sub(r"\w+", marked, paragraph) for paragraph in article] for article in articles]
    rng = random.Random(0)
    with path.open("wb") as file:
        for copy, ending in enumerate(
            ["", *map("".join, itertools.product(string.ascii_lowercase, repeat=2))]
        ):
            for article in articles:
                text = "\n".join([f"Part {copy}.", *rng.sample(article, len(article))]).replace("\0", ending)
                file.write(json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n")
                if file.tell() >= size:
                    return


def time_bertjax(*arguments):
    started, peak = time.perf_counter(), 0
    command = [sys.executable, "-m", "bertjax", "prepare", *map(str, arguments), "--json"]
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(member.memory_info().rss for member in [process, *process.children(True)]))
        time.sleep(0.1)
    summary = json.load(process.stdout)
    return time.perf_counter() - started, peak, summary["tokens"] + summary["valid_tokens"]


def time_transformers(path, batch_size):
    tokenizer, seconds, tokens = transformers.AutoTokenizer.from_pretrained(MODEL), 0, 0
    only_ids = {"add_special_tokens": False, "return_attention_mask": False, "return_token_type_ids": False}
    with path.open("rb") as file:
        paragraphs = (paragraph for line in file for paragraph in json.loads(line)["text"].split("\n"))
        while batch := list(itertools.islice(paragraphs, batch_size)):
            started = time.perf_counter()
            tokens += sum(map(len, tokenizer(batch, verbose=False, **only_ids)["input_ids"]))
            seconds += time.perf_counter() - started
    return seconds, tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", metavar="WIKIEXTRACTOR_FOLDER")
    parser.add_argument("--megabytes", type=float, nargs="+", default=[100, 1000])
    parser.add_argument("--batch-size", type=int, default=1000)
    options = parser.parse_args()
    articles = articles_in(options.folder)
    print("| Text | transformers | `prepare --tokenizer` | Lead | With a new vocabulary | Lead |")
    print("| --- " * 6 + "|")
    for megabytes in options.megabytes:
        with tempfile.TemporaryDirectory() as scratch:
            write_text(articles, text := Path(scratch, "text.jsonl"), megabytes * 1e6)
            theirs, expected = time_transformers(text, options.batch_size)
            given = time_bertjax(text, "--out", Path(scratch, "given"), "--tokenizer", MODEL)
            trained = time_bertjax(text, "--out", Path(scratch, "trained"))
        assert abs(given[2] / expected - 1) < 1e-4, (given[2], expected)
        cells = (f"{s:.1f} s, {peak / 1e6:.0f} MB | {theirs / s:.1f}x" for s, peak, _ in (given, trained))
        print(f"| {megabytes:,g} MB | {theirs:.1f} s | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
