"""Loading a model from a folder that transformers has written."""

from typing import Any

import numpy as np
from etils.epath import Path

from bertjax.config.schema import ModelConfig, TaskConfig
from bertjax.errors import require
from bertjax.messages import log
from bertjax.model.families.base import Family
from bertjax.model.families.catalog import FAMILIES
from bertjax.model.network import Network, abstract_network
from bertjax.storage.transformers.names import (
    ACTIVATIONS,
    OWN_KEY,
    PROBLEM_TYPES,
    TASK_CLASSES,
    Names,
    head_mark,
    head_name,
    oriented,
)
from bertjax.storage.transformers.tensors import read_tensors, refuse_tensorflow
from bertjax.system.files import PathLike, as_path, read_json, read_settings
from bertjax.system.hub import model_folder
from bertjax.tokenization.loading import FILES as TOKENIZER_FILES
from bertjax.tokenization.tokenizer import Tokenizer
from bertjax.weights import weights_of, with_weights

_MOST_PADDING = 128
_NEVER_PLAIN = "pruned_heads", "quantization_config", "auto_map"
"""Keys of config.json that make a model of any family another network. The last names its own code."""


def _task(
    model: PathLike, family: Family, settings: dict[str, Any], tensors: dict[str, np.ndarray]
) -> tuple[TaskConfig | None, int]:
    """What a fine-tuned model does, and how many outputs its head has."""
    architectures = [f"For{name.rpartition('For')[2]}" for name in settings.get("architectures") or []]
    kind = next(
        (kind for kind, (name, _) in TASK_CLASSES.items() if name in architectures),
        None,
    )
    # transformers reads a left-to-right model at [CLS], which has seen nothing.
    if kind is None or (settings.get("is_decoder") and TASK_CLASSES[kind][1] == "sequence"):
        return None, 0
    bias = head_name(family, kind, "bias")
    require(bias in tensors, f"{model} lacks the weight {bias}.")
    outputs, names = len(tensors[bias]), settings.get("id2label") or {}
    if kind == "classify":
        stated = [ours for ours, theirs in PROBLEM_TYPES.items() if theirs == settings.get("problem_type")]
        kind = stated[0] if stated else "regress" if outputs == 1 else kind
    positions = settings.get("max_position_embeddings", ModelConfig.max_positions)
    values = {"name": kind, "max_len": min(positions, 384) if kind == "squad" else positions}
    if kind in ("classify", "multilabel", "ner") or (kind == "regress" and outputs > 1):
        values["labels"] = [str(names.get(str(n), f"LABEL_{n}")) for n in range(outputs)]
    values["gives_logit"] = kind == "regress" and not settings.get("problem_type")
    values["score_function"] = (settings.get("sentence_transformers") or {}).get(
        "activation_fn", settings.get("sbert_ce_default_activation_function")
    )
    # If transformers has trained the head since, what bertjax wrote may no longer hold.
    own = settings.get(OWN_KEY) or {}
    if own.get("head") == head_mark(family, kind, tensors):
        values |= own["task"]
    if kind == "multilabel" and values["name"] == "classify":  # As the first release exported one.
        values["name"] = kind
    return TaskConfig.given(values), outputs


def download(model: PathLike) -> Path:
    """The model's folder, with all that `load` and sentence-transformers' settings need."""
    refuse_tensorflow(as_path(model))
    if (config := model_folder(model, ["config.json"]) / "config.json").exists():
        _family(model, read_json(config))  # So that another kind of model is refused before it is fetched.
    modules = ["modules.json", "*sentence_*.json", "[0-9]_*/config.json", "[0-9]_*/model.safetensors"]
    return model_folder(model, ["config.json", "model*.safetensors", *TOKENIZER_FILES, *modules])


def load(model: PathLike, folder: Path) -> tuple[Network, Tokenizer, TaskConfig | None, int]:
    """The encoder, with whichever of the pooler and the heads the files hold, and its longest text."""
    require((folder / "config.json").exists(), f"{model} is not a model: it has no run.json or config.json.")
    settings = read_json(folder / "config.json")
    family = _family(model, settings)
    settings = family.config_defaults | settings
    tokenizer = Tokenizer.load(folder)
    tensors = read_tensors(model, folder, family)
    family.after_reading(settings, tensors)
    task, outputs = _task(model, family, settings, tensors)
    names = Names(family, TASK_CLASSES[task.kind][0] if task else "")

    def holds(module: str) -> bool:
        return any(name.startswith(names.within(module)) for name in tensors)

    heads = (
        [TASK_CLASSES[task.kind][1]] if task else [head for head in ("mlm", "nsp") if holds(f"heads.{head}")]
    )
    require(
        settings.get("tie_word_embeddings", True) or "mlm" not in heads,
        f"{model} has tie_word_embeddings false, and bertjax's output embeddings are tied to its input ones.",
    )
    pooler = (
        holds("encoder.pooler")
        or "nsp" in heads
        or ("sequence" in heads and bool(names.within("encoder.pooler")))
    )
    network = abstract_network(_config(model, family, settings, pooler=pooler, outputs=outputs), heads)
    weights = {}
    for name, like in weights_of(network).items():
        theirs = str(names.of(name))
        require(theirs in tensors, f"{model} lacks the weight {theirs}.")
        weights[name] = oriented(name, tensors.pop(theirs))
        require(
            weights[name].shape == like.shape, f"{model}: {theirs} does not have the shape in config.json."
        )
    unused = sorted(tensors.keys() - set(family.buffers))
    of_encoder = [name for name in unused if name.startswith(family.encoder_parts) and "pooler" not in name]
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


def _family(model: PathLike, settings: dict[str, Any]) -> Family:
    known, kind = (
        {family.model_type: family for family in FAMILIES.values()},
        settings.get("model_type", "bert"),
    )
    require(kind in list(known), f"{model} has model_type {kind}, and bertjax reads only {', '.join(known)}.")
    for name, plain in (known[kind].plain_config | dict.fromkeys(_NEVER_PLAIN)).items():
        found = settings.get(name)
        require(
            not found or found == plain,
            f"{model} has {name} {found!s:.80} in its config.json, and bertjax reads only plain {kind}.",
        )
    require(
        settings.get("is_causal") in (None, bool(settings.get("is_decoder"))),
        f"{model} has an is_causal in its config.json that its is_decoder contradicts.",
    )
    return known[kind]


def _config(model: PathLike, family: Family, settings: dict[str, Any], **more: Any) -> ModelConfig:
    wanted = settings.get(family.activation_key, "gelu")
    activation = next((ours for ours, names in ACTIVATIONS.items() if wanted in names), None)
    require(activation, f"{model} uses the activation {wanted}, which bertjax does not have.")
    values = {ours: settings[theirs] for ours, theirs in family.config_names.items() if theirs in settings}
    return ModelConfig.given(values | {"activation": activation, "family": family.model_type} | more)
