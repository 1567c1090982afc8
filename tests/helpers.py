import json
import os
import random
import shutil
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager
from functools import cache
from tempfile import TemporaryDirectory

import jax
import numpy as np

import bertjax as bj
from bertjax.config.schema import TaskConfig
from bertjax.config.settings import LabelSettings
from bertjax.data.corpus.prepared import Split
from bertjax.model.network import abstract_network
from bertjax.tasks.catalog import task_for
from bertjax.tokenization.tokenizer import Specials
from bertjax.tokenization.vocabulary import train_tokenizer
from bertjax.weights import weights_of, with_weights

SMALL_RUN = {"layers": 1, "width": 32, "seq_len": 32, "batch_size": 8, "steps": 20, "save_every": 5}
WORDS = [a + b for a in ("ba", "ki", "mo", "su") for b in ("da", "le", "ni", "po", "ru")]
TINY_HUB_MODEL = "google/bert_uncased_L-2_H-128_A-2"


def toy_text(documents=120, seed=0):
    """A language whose words follow one another in a fixed cycle, one sentence a line."""
    rng = random.Random(seed)

    def sentence():
        first = rng.randrange(len(WORDS))
        return " ".join(WORDS[(first + n) % len(WORDS)] for n in range(rng.randint(5, 12))) + "."

    return (
        "\n\n".join("\n".join(sentence() for _ in range(rng.randint(2, 8))) for _ in range(documents)) + "\n"
    )


def trained_tokenizer(texts, size, **rules):
    return train_tokenizer(
        Counter(" ".join(texts).split(" ")), size, bj.Tokenizer(tuple(Specials()), **rules)
    )


def texts(corpus, split=None):
    """Its training documents, or those of `split`."""
    split = split or corpus.train
    return [corpus.tokenizer.decode(split.document(n)) for n in range(len(split.documents))]


def numbered_split(documents):
    """From sentence lengths: a corpus whose token n has id n + 5, so each id says where it is from."""
    sentences = np.cumsum([0, *(length for document in documents for length in document)])
    borders = np.cumsum([0, *map(len, documents)])
    split = Split(np.arange(sentences[-1]) + 5, sentences, np.stack([borders[:-1], borders[1:]], 1))
    return split, bj.Tokenizer((*Specials(), *(f"w{n}" for n in range(sentences[-1]))))


def unmasked(batch):
    tokens = np.array(batch.inputs.token_ids)
    positions, labels, weights = batch.targets["mlm"]
    rows, slots = np.nonzero(weights)
    tokens[rows, positions[rows, slots]] = labels[rows, slots]
    return tokens


def sequences(batch):
    """Each sequence's row and columns."""
    for row, ids in enumerate(batch.inputs.sequence_ids):
        for number in range(1, ids.max() + 1):
            yield row, np.flatnonzero(ids == number)


def lively_network(config, heads=("mlm", "nsp"), dtype="float32", **options):
    """Every weight random and large: at their initial values, a swapped bias or a wrong mask hardly shows."""
    network = abstract_network(config, heads, dtype=np.dtype(dtype), **options)
    rng = np.random.default_rng(0)
    weights = {
        name: 0.2 * rng.standard_normal(weight.shape, np.float32) + np.float32(name.endswith("scale"))
        for name, weight in weights_of(network).items()
    }
    return with_weights(network, jax.device_put(weights))


def toy_tokenizer():
    letters = "abcdefghijklmnopqrstuvwxyzのはがきょう"
    pieces = (*WORDS, *letters, *(f"##{letter}" for letter in letters), *".,?'")
    return bj.Tokenizer((*Specials(), *pieces), strip_accents=True)


def lively_bert(task=None, **changes):
    """A random model over `toy_tokenizer`, with the head of `task` if one is given."""
    tokenizer = toy_tokenizer()
    job = task and task_for(task, tokenizer)
    shape = {"vocab_size": len(tokenizer), "layers": 1, "width": 16, "heads": 2, "max_positions": 64}
    head = {"outputs": job.outputs, "pooler": job.head == "sequence"} if job else {}
    config = bj.model_config(**shape | head | changes)
    return bj.Bert(lively_network(config, [job.head] if job else []), tokenizer, task)


def toy_sentence(rng, low=2, high=10):
    return " ".join(rng.choices(WORDS, k=rng.randint(low, high)))


def read_examples(task, data, labelled=True, **settings):
    job, reading = task_for(TaskConfig(task, 32), toy_tokenizer()), LabelSettings(**settings)
    return job.read_labelled(data, reading).examples if labelled else list(job.read(data, reading))


def assert_trees_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], tolerance, tolerance, err_msg=name)


def flags(settings):
    return [str(part) for name, value in settings.items() for part in ("--" + name.replace("_", "-"), value)]


def command(*arguments, devices=1, module="bertjax", **options):
    """A started `bertjax` process."""
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, arguments)],
        env=os.environ
        | {"JAX_NUM_CPU_DEVICES": str(devices)}
        | ({"JAX_PLATFORMS": "cpu"} if devices > 1 else {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def hosts(count, *arguments, **options):
    """The same command in that many processes, which meet on loopback. None outlives the block."""
    meeting = flags({"coordinator": f"127.0.0.1:{free_port()}", "num_processes": count})
    joining = [[*meeting, "--process-id", n] if count > 1 else [] for n in range(count)]
    processes = [command(*arguments, *extra, **options) for extra in joining]
    try:
        yield processes
    finally:
        for process in processes:
            with process:
                process.kill()


def wait_until(condition, process):
    deadline = time.monotonic() + 400
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def finish(process):
    out, err = process.communicate(timeout=400)
    assert process.returncode == 0, err
    return out, err


def weights(model):
    return weights_of(bj.load(model).network)


def cut_back(run, folder, step):
    """A copy of the run as if it had died after saving `step`."""
    shutil.copytree(run, folder)
    for path in (folder / "checkpoints").iterdir():
        if int(path.name) > step:
            shutil.rmtree(path)
    return folder


def saved_steps(run):
    return sorted(int(path.name) for path in (run / "checkpoints").glob("*") if path.name.isdigit())


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def toy_pipeline(kind):
    """A tokenizer of transformers over `toy_text`: RoBERTa's for "bpe", and XLM-R's for "unigram"."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    if kind == "unigram":
        pieces = [
            *(f"▁{word}" for word in WORDS),
            *"▁abcdefghijklmnopqrstuvwxyzのはがきょうé.,?'()<>/",
            "le,",
            "▁(",
        ]
        scored = [(piece, -1 - number / 10) for number, piece in enumerate(pieces)]
        return transformers.XLMRobertaTokenizer([*((token, 0.0) for token in specials), *scored])
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    learner.train_from_iterator([toy_text(20), "a    b \n\n" * 99], trainer)
    model = json.loads(learner.to_str())["model"]
    mask = transformers.AddedToken("<mask>", lstrip=True, special=True)
    return transformers.RobertaTokenizer(model["vocab"], list(map(tuple, model["merges"])), mask_token=mask)


@cache
def toy_tokenizer_of(kind, added=(), **parts):
    """bertjax's for `toy_pipeline`, with more tokens or other parts, or `toy_tokenizer` for "wordpiece"."""
    if kind == "wordpiece":
        return toy_tokenizer()
    backend = toy_pipeline(kind).backend_tokenizer
    for name, part in parts.items():
        setattr(backend, name, part)
    backend.add_tokens(list(added))
    with TemporaryDirectory() as folder:
        backend.save(f"{folder}/mine.json")
        return bj.Tokenizer.load(f"{folder}/mine.json")


def their_toy(family, kind, folder, **changes):
    """Saves a model of transformers, with every weight random and large. `kind` is as in MaskedLM."""
    import torch
    import transformers

    if family in ("distilbert", "electra"):
        its_class = transformers.DistilBertTokenizer if family == "distilbert" else transformers.BertTokenizer
        tokenizer = its_class(toy_tokenizer().ids)
    else:
        tokenizer = toy_pipeline("unigram" if family in ("xlm-roberta", "camembert") else "bpe")
    shape = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 66,
    }
    own = {
        "modernbert": {
            "intermediate_size": 24,
            "num_hidden_layers": 2,
            "local_attention": 6,
            "hidden_activation": "silu",
            "classifier_pooling": "cls" if kind == "MultipleChoice" else "mean",
            "global_rope_theta": 50.0,
            "local_rope_theta": 7.0,
        }
        | {f"{name}_token_id": 0 for name in ("bos", "eos", "cls", "sep")},
        "distilbert": {"hidden_dim": 24, "activation": "silu"},
        "electra": {"embedding_size": 8, "intermediate_size": 24, "hidden_act": "silu"},
    }.get(family, {"intermediate_size": 24, "type_vocab_size": 1, "hidden_act": "silu"})
    labels = {"num_labels": 3} if "Classification" in kind else {}
    ids = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    config = transformers.AutoConfig.for_model(family, **shape | own | labels | ids | changes)
    model = getattr(transformers, f"AutoModel{kind and 'For'}{kind}").from_config(config)
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        weight.data.normal_(float("norm.weight" in name.lower()), 0.3)
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return folder
