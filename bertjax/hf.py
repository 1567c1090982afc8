"""Hugging Face model folders, in both directions, from one table of names."""

import os
import re
import shlex
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np
from etils.epath import Path
from flax import serialization, traverse_util
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from bertjax.config import ModelConfig, TaskConfig
from bertjax.errors import UsageError, require
from bertjax.files import PathLike, as_path, is_local, new_folder, read_json, read_settings, write_json
from bertjax.hub import model_folder
from bertjax.messages import log
from bertjax.model.activations import built_in_name
from bertjax.model.heads import Network, abstract_network
from bertjax.tokenizer import Tokenizer
from bertjax.tokenizer_files import FILES as TOKENIZER_FILES
from bertjax.weights import weights_of, with_weights

_MODULES = {  # ours: theirs, without the "bert." before the encoder's
    "encoder.embeddings.tokens": "embeddings.word_embeddings",
    "encoder.embeddings.positions": "embeddings.position_embeddings",
    "encoder.embeddings.types": "embeddings.token_type_embeddings",
    "encoder.embeddings.norm": "embeddings.LayerNorm",
    "encoder.layers.#.attention.query": "encoder.layer.#.attention.self.query",
    "encoder.layers.#.attention.key": "encoder.layer.#.attention.self.key",
    "encoder.layers.#.attention.value": "encoder.layer.#.attention.self.value",
    "encoder.layers.#.attention.out": "encoder.layer.#.attention.output.dense",
    "encoder.layers.#.attention_norm": "encoder.layer.#.attention.output.LayerNorm",
    "encoder.layers.#.up": "encoder.layer.#.intermediate.dense",
    "encoder.layers.#.down": "encoder.layer.#.output.dense",
    "encoder.layers.#.output_norm": "encoder.layer.#.output.LayerNorm",
    "encoder.pooler": "pooler.dense",
    "heads.mlm": "cls.predictions",
    "heads.mlm.dense": "cls.predictions.transform.dense",
    "heads.mlm.norm": "cls.predictions.transform.LayerNorm",
    "heads.nsp.dense": "cls.seq_relationship",
    "heads.sequence.dense": "classifier",
    "heads.span.dense": "qa_outputs",
    "heads.tag.dense": "classifier",
}
_TASKS = {  # our kind of task: their architecture, and our head
    "classify": ("BertForSequenceClassification", "sequence"),
    "regress": ("BertForSequenceClassification", "sequence"),
    "multilabel": ("BertForSequenceClassification", "sequence"),
    "choice": ("BertForMultipleChoice", "sequence"),
    "squad": ("BertForQuestionAnswering", "span"),
    "ner": ("BertForTokenClassification", "tag"),
}
_OWN_KEY = "bertjax_task"
"""In config.json: what bertjax knows of a task that transformers has no place for."""
_SETTINGS = {
    "vocab_size": "vocab_size",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "ffn_width": "intermediate_size",
    "max_positions": "max_position_embeddings",
    "type_vocab_size": "type_vocab_size",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
    "head_dropout": "classifier_dropout",
    "norm_epsilon": "layer_norm_eps",
    "causal": "is_decoder",
}
_PLAIN = {
    "model_type": "bert",
    "position_embedding_type": "absolute",
    "add_cross_attention": False,
    "pruned_heads": None,
    "quantization_config": None,
    "auto_map": None,  # The model's own code.
}
"""Keys that would make it another network, unless they are empty or have these values."""
_PROBLEM_TYPES = {"regress": "regression", "multilabel": "multi_label_classification"}
_ACTIVATIONS = {  # ours: the name to write, then others for the same function
    "gelu": ("gelu", "gelu_python"),
    "gelu_tanh": ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"),
    "relu": ("relu",),
    "relu2": ("relu2",),
    "leaky_relu": ("leaky_relu",),
    "tanh": ("tanh",),
    "sigmoid": ("sigmoid",),
    "silu": ("silu", "swish"),
}
# As TensorFlow's and Flax's checkpoints spell the last part of a name.
_LEAVES = {"gamma": "weight", "beta": "bias", "scale": "weight", "embedding": "weight", "kernel": "weight"}
_TIED = {
    "cls.predictions.decoder.weight": "embeddings.word_embeddings.weight",
    "cls.predictions.decoder.bias": "cls.predictions.bias",
}
_FLAX_FILE = "flax_model.msgpack"
_MOST_PADDING = 128


def _their_name(ours: str) -> str:
    module, leaf = (ours, "weight") if ours in _MODULES else ours.rsplit(".", 1)
    layer = "".join(re.findall(r"\d+", module))
    return f"{_MODULES[re.sub(r'[0-9]+', '#', module)].replace('#', layer)}.{_LEAVES.get(leaf, leaf)}"


def _oriented(name: str, array: Any) -> np.ndarray:
    """PyTorch stores a dense layer's matrix as [outputs, inputs], and Flax as [inputs, outputs]."""
    return np.ascontiguousarray(np.asarray(array).T if name.endswith(".kernel") else array, np.float32)


def export(
    network: Network,
    tokenizer: Tokenizer,
    task: TaskConfig | None,
    longest: int,
    folder: Path,
    write_more: Callable[[Path], None] | None = None,
) -> None:
    config = network.encoder.config
    _require_expressible(network)
    require(not task or task.kind in _TASKS, "transformers has no head for this task. Name yours KIND:NAME.")
    settings = {
        "model_type": "bert",
        "architectures": [_TASKS[task.kind][0] if task else _pretraining_architecture(network)],
        "hidden_act": _their_activation(network),
        "pad_token_id": tokenizer.special_id("pad"),
        **{theirs: getattr(config, ours) for ours, theirs in _SETTINGS.items()},
    }
    prefix = "bert." if len(network.heads) else ""
    tensors = {
        prefix * name.startswith("encoder.") + _their_name(name): _oriented(name, array)
        for name, array in weights_of(network).items()
    }
    if task and task.kind == "regress":
        tensors["classifier.weight"] = tensors["classifier.weight"] * task.scale
        tensors["classifier.bias"] = tensors["classifier.bias"] * task.scale + task.shift
    if task:
        settings |= _task_settings(task, _head_mark(task.kind, tensors))
    # So that transformers cuts a text where bertjax does, and no sooner where bertjax uses windows.
    limit = task.max_len if task and "sequence" in network.heads else longest
    with new_folder(folder, "config.json") as staging:
        (staging / "model.safetensors").write_bytes(safetensors.save(tensors, {"format": "pt"}))
        tokenizer.save(staging, model_max_length=limit)
        write_json(staging / "config.json", settings)
        if write_more:
            write_more(staging)


def _their_activation(network: Network) -> str:
    if name := built_in_name(network.encoder.activation):
        return _ACTIVATIONS[name][0]
    raise UsageError(
        f"transformers cannot express the activation {network.encoder.config.activation}, and another would "
        f"change the model's outputs. These can be exported: {', '.join(_ACTIVATIONS)}."
    )


def _require_expressible(network: Network) -> None:
    config = network.encoder.config
    for present, part in [
        (config.bilstm, "a BiLSTM"),
        (config.features not in ((), (config.layers,)), "a head on other layers than the last"),
        (config.causal and "sequence" in network.heads, "a head on a left-to-right model's last token"),
    ]:
        require(
            not present, f"transformers' BERT cannot express {part}. Use this model with bertjax predict."
        )


def _pretraining_architecture(network: Network) -> str:
    return {
        (): "BertModel",
        ("mlm",): "BertLMHeadModel" if network.encoder.config.causal else "BertForMaskedLM",
        ("nsp",): "BertForNextSentencePrediction",
        ("mlm", "nsp"): "BertForPreTraining",
    }[tuple(sorted(network.heads))]


def _head_mark(kind: str, tensors: dict[str, np.ndarray]) -> int:
    return zlib.crc32(tensors[_their_name(f"heads.{_TASKS[kind][1]}.dense.bias")].tobytes())


def _task_settings(task: TaskConfig, mark: int) -> dict[str, Any]:
    elsewhere = "labels", "shift", "scale", "score_function"
    own = {name: value for name, value in asdict(task).items() if name not in elsewhere}
    settings: dict[str, Any] = {_OWN_KEY: {"head": mark, "task": own}}
    labels = task.labels or ("value",) * (task.kind == "regress")
    if labels:
        settings["id2label"] = dict(enumerate(labels))
        settings["label2id"] = {label: number for number, label in enumerate(labels)}
    if task.kind in _PROBLEM_TYPES:
        settings["problem_type"] = _PROBLEM_TYPES[task.kind]
    if task.score_function:
        settings["sentence_transformers"] = {"activation_fn": task.score_function}
    return settings


def _task(
    model: PathLike, settings: dict[str, Any], tensors: dict[str, np.ndarray]
) -> tuple[TaskConfig | None, int]:
    """What a fine-tuned model does, and how many outputs its head has."""
    architectures = settings.get("architectures") or []
    kind = next((kind for kind, (name, _) in _TASKS.items() if name in architectures), None)
    # transformers reads a left-to-right model at [CLS], which has seen nothing.
    if kind is None or (settings.get("is_decoder") and _TASKS[kind][1] == "sequence"):
        return None, 0
    bias = _their_name(f"heads.{_TASKS[kind][1]}.dense.bias")
    require(bias in tensors, f"{model} lacks the weight {bias}.")
    outputs, names = len(tensors[bias]), settings.get("id2label") or {}
    if kind == "classify":
        stated = [ours for ours, theirs in _PROBLEM_TYPES.items() if theirs == settings.get("problem_type")]
        kind = stated[0] if stated else "regress" if outputs == 1 else kind
    positions = settings.get("max_position_embeddings", ModelConfig.max_positions)
    values = {"name": kind, "max_len": min(positions, 384) if kind == "squad" else positions}
    if kind in ("classify", "multilabel", "ner") or (kind == "regress" and outputs > 1):
        values["labels"] = [str(names.get(str(n), f"LABEL_{n}")) for n in range(outputs)]
    values["score_function"] = (settings.get("sentence_transformers") or {}).get(
        "activation_fn", settings.get("sbert_ce_default_activation_function")
    )
    # If transformers has trained the head since, what bertjax wrote may no longer hold.
    own = settings.get(_OWN_KEY) or {}
    if own.get("head") == _head_mark(kind, tensors):
        values |= own["task"]
    if kind == "multilabel" and values["name"] == "classify":  # As the first release exported one.
        values["name"] = kind
    return TaskConfig.given(values), outputs


def download(model: PathLike) -> Path:
    """The model's folder, with all that `load` and sentence-transformers' settings need."""
    _refuse_tensorflow(as_path(model))
    modules = ["modules.json", "*sentence_*.json", "[0-9]_*/config.json", "[0-9]_*/model.safetensors"]
    return model_folder(model, ["config.json", "model*.safetensors", *TOKENIZER_FILES, *modules])


def _refuse_tensorflow(path: Path) -> None:
    """Google's checkpoints are named by their folder, by a file, or by what their files' names share."""
    if path.is_dir():
        checkpoint = any(path.glob("*ckpt*.index")) or (path / "tf_model.h5").exists()
        found = checkpoint and not any(path.glob("model*.safetensors")) and not (path / _FLAX_FILE).exists()
    else:
        found = ".ckpt" in path.name and any(path.parent.glob("*ckpt*.index"))
    require(
        not found,
        f"{path} is a TensorFlow checkpoint, which bertjax does not read. Google's models are on the Hugging "
        "Face Hub, as google-bert/bert-base-uncased is. Convert one of your own with transformers 4.",
    )


def load(model: PathLike, folder: Path) -> tuple[Network, Tokenizer, TaskConfig | None, int]:
    """The encoder, with whichever of the pooler and the heads the files hold, and its longest text."""
    require((folder / "config.json").exists(), f"{model} is not a model: it has no run.json or config.json.")
    settings = read_json(folder / "config.json")
    _require_plain_bert(model, settings)
    tokenizer = Tokenizer.load(folder)
    tensors = _read_tensors(model, folder)
    _tie(model, tensors)

    def holds(module: str) -> bool:
        prefixes = tuple(theirs + "." for ours, theirs in _MODULES.items() if ours.startswith(module))
        return any(name.startswith(prefixes) for name in tensors)

    task, outputs = _task(model, settings, tensors)
    heads = [_TASKS[task.kind][1]] if task else [each for each in ("mlm", "nsp") if holds(f"heads.{each}")]
    require(
        settings.get("tie_word_embeddings", True) or "mlm" not in heads,
        f"{model} has tie_word_embeddings false, and BERT's output embeddings are tied to its input ones.",
    )
    pooler = holds("encoder.pooler") or "nsp" in heads or "sequence" in heads
    network = abstract_network(_config(model, settings, pooler=pooler, outputs=outputs), heads)
    weights = {}
    for name, like in weights_of(network).items():
        theirs = _their_name(name)
        require(theirs in tensors, f"{model} lacks the weight {theirs}.")
        weights[name] = _oriented(name, tensors.pop(theirs))
        require(
            weights[name].shape == like.shape, f"{model}: {theirs} does not have the shape in config.json."
        )
    unused = sorted(tensors.keys() - {"embeddings.position_ids", "embeddings.token_type_ids"})
    of_encoder = [each for each in unused if each.startswith(("encoder.", "embeddings."))]
    require(not of_encoder, f"{model} has weights that its config.json does not describe: {of_encoder[:1]}.")
    if unused:
        log.info("Not used from %s: %s.", model, ", ".join(unused))
    _require_whole_vocabulary(model, folder, len(tokenizer), network.encoder.config.vocab_size)
    return with_weights(network, weights), tokenizer, task, _longest(folder, network.encoder.config)


def _require_whole_vocabulary(model: PathLike, folder: Path, tokens: int, rows: int) -> None:
    require(tokens <= rows, f"{model} has {tokens:,} tokens but embeddings for only {rows:,}.")
    if rows - tokens > _MOST_PADDING:  # Some sound models have such spare rows, too.
        sign = f"{model} has embeddings for {rows:,} tokens, but only {tokens:,} tokens"
        in_lines = not (folder / "tokenizer.json").exists()
        require(
            not in_lines or (folder / "vocab.txt").read_bytes().endswith(b"\n"),
            f"{sign}: its vocab.txt is cut short.",
        )
        log.warning("%s. Check that its vocabulary is whole.", sign)


def _longest(folder: Path, config: ModelConfig) -> int:
    stated = read_settings(folder / "tokenizer_config.json").get("model_max_length")
    return stated if isinstance(stated, int) and 0 < stated < config.max_positions else config.max_positions


def _require_plain_bert(model: PathLike, settings: dict[str, Any]) -> None:
    for name, plain in _PLAIN.items():
        found = settings.get(name)
        require(
            not found or found == plain,
            f"{model} has {name} {found!s:.80} in its config.json, and bertjax reads only a plain BERT.",
        )
    require(
        settings.get("is_causal") in (None, bool(settings.get("is_decoder"))),
        f"{model} has an is_causal in its config.json that its is_decoder contradicts.",
    )


def _config(model: PathLike, settings: dict[str, Any], **more: Any) -> ModelConfig:
    wanted = settings.get("hidden_act", "gelu")
    activation = next((ours for ours, names in _ACTIVATIONS.items() if wanted in names), None)
    require(activation, f"{model} uses the activation {wanted}, which bertjax does not have.")
    values = {ours: settings[theirs] for ours, theirs in _SETTINGS.items() if theirs in settings}
    return ModelConfig.given(values | {"activation": activation} | more)


def _read_tensors(model: PathLike, folder: Path) -> dict[str, np.ndarray]:
    """Arrays under PyTorch's present names and orientation, without the "bert." prefix."""
    files = sorted(folder.glob("model-*-of-*.safetensors")) or list(folder.glob("model.safetensors"))
    flax_file = folder / _FLAX_FILE if files else model_folder(model, [_FLAX_FILE]) / _FLAX_FILE
    require(
        files or flax_file.exists() or not as_path(model).exists() or (folder / "pytorch_model.bin").exists(),
        f"{model} has no weights: its model.safetensors is missing.",
    )
    require(
        files or flax_file.exists(),
        f"{model} has no model.safetensors or {_FLAX_FILE}. bertjax never opens pytorch_model.bin, because "
        "a pickle can run code. If you trust it, convert it and use the folder converted:\n  "
        + _conversion_command(model, folder),
    )
    try:
        if files:
            stored = {name: array for file in files for name, array in read_safetensors(file).items()}
        else:
            stored = traverse_util.flatten_dict(
                serialization.msgpack_restore(flax_file.read_bytes()), sep="."
            )
    except (SafetensorError, ValueError, KeyError, AssertionError) as error:
        raise UsageError(f"the weights of {model} are damaged: {error}.") from None
    tensors = {}
    for name, array in stored.items():
        module, _, leaf = name.removeprefix("bert.").rpartition(".")
        tensors[f"{module}.{_LEAVES.get(leaf, leaf)}"] = _oriented(name, array)
    return tensors


def read_safetensors(file: Path) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory() as scratch:
        if not is_local(file):
            file.copy(file := Path(scratch) / file.name)
        return safetensors.load_file(file)


def _conversion_command(model: PathLike, folder: Path) -> str:
    # Tensor by tensor: a model class would drop some of the file's heads, or make up others.
    script = (
        "import shutil, sys, torch, safetensors.torch as s, transformers.utils as u; "
        'w = torch.load(u.cached_file(sys.argv[1], "pytorch_model.bin"), "cpu", weights_only=True); '
        'shutil.copytree(sys.argv[2], "converted"); '
        's.save_file({k: w[k].contiguous().clone() for k in w}, "converted/model.safetensors")'
    )
    return shlex.join(["python", "-c", script, os.fspath(model), os.fspath(folder)])


def _tie(model: PathLike, tensors: dict[str, np.ndarray]) -> None:
    """Files hold either name of a tied pair, or both."""
    for alias, name in _TIED.items():
        if alias in tensors:
            array = tensors.pop(alias)
            if name.endswith("bias"):  # The decoder's is the one that transformers applies.
                tensors[name] = array
            require(
                np.array_equal(tensors.setdefault(name, array), array),
                f"{model} has output embeddings of its own, and BERT's are tied to its input embeddings.",
            )
