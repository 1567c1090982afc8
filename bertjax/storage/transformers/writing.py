"""Exporting a model as a folder that transformers loads."""

import re
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from etils.epath import Path
from safetensors import numpy as safetensors

from bertjax.config.schema import TaskConfig
from bertjax.errors import UsageError, require
from bertjax.messages import log
from bertjax.model.activations import built_in_name
from bertjax.model.families.base import Family
from bertjax.model.families.catalog import family_of
from bertjax.model.network import Network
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
from bertjax.system.files import new_folder, write_json
from bertjax.tokenization.tokenizer import Tokenizer
from bertjax.weights import weights_of

_UNWANTED = re.compile(r"drill_\w+|embed")
"""Heads that nobody misses. An embedder's dense layers have files of their own."""
_SPECIAL_IDS = {"pad": "pad", "cls": "cls", "sep": "sep", "bos": "cls", "eos": "sep"}
"""Without them, a config would have the ids of its family's released vocabulary."""


def export(
    network: Network,
    tokenizer: Tokenizer,
    task: TaskConfig | None,
    longest: int,
    folder: Path,
    write_more: Callable[[Path], None] | None = None,
) -> None:
    config, family = network.encoder.config, family_of(network.encoder.config)
    _require_expressible(network)
    require(
        not task or task.kind in TASK_CLASSES,
        "transformers has no model for this task. Your own exports only if it subclasses a built-in one, "
        "under a name such as classify:mine.",
    )
    heads = [name for name in network.heads if f"heads.{name}.dense" in family.module_names]
    if own := [name for name in network.heads if name not in heads and not _UNWANTED.fullmatch(name)]:
        log.info("transformers has no place for the head of %s, so that is left out.", ", ".join(own))
    its_class = TASK_CLASSES[task.kind][0] if task else _pretraining_class(family, heads, config.causal)
    settings = {
        "model_type": family.model_type,
        "architectures": [family.class_prefix + its_class],
        family.activation_key: _their_activation(network),
        **{f"{theirs}_token_id": tokenizer.special_id(ours) for theirs, ours in _SPECIAL_IDS.items()},
        **{theirs: getattr(config, ours) for ours, theirs in family.config_names.items()},
    }
    names, weights = Names(family, its_class), weights_of(network)
    tensors = {theirs: oriented(name, weights[name]) for name in weights if (theirs := names.of(name))}
    family.before_writing(settings, tensors)
    if heads:
        tensors = {
            family.encoder_prefix + name if name.startswith(family.encoder_parts) else name: tensor
            for name, tensor in tensors.items()
        }
    if task and task.kind == "regress":
        weight, bias = (head_name(family, task.kind, leaf) for leaf in ("weight", "bias"))
        tensors[weight], tensors[bias] = tensors[weight] * task.scale, tensors[bias] * task.scale + task.shift
    if task:
        settings |= _task_settings(task, head_mark(family, task.kind, tensors))
    # So that transformers cuts a text where bertjax does, and no sooner where bertjax uses windows.
    limit = task.max_len if task and "sequence" in network.heads else longest
    with new_folder(folder, "config.json") as staging:
        (staging / "model.safetensors").write_bytes(safetensors.save(tensors, {"format": "pt"}))
        tokenizer.save(staging, max_len=limit)
        write_json(staging / "config.json", settings)
        if write_more:
            write_more(staging)


def _their_activation(network: Network) -> str:
    if name := built_in_name(network.encoder.activation):
        return ACTIVATIONS[name][0]
    raise UsageError(
        f"transformers cannot express the activation {network.encoder.config.activation}, and another would "
        f"change the model's outputs. These can be exported: {', '.join(ACTIVATIONS)}."
    )


def _require_expressible(network: Network) -> None:
    config, family = network.encoder.config, family_of(network.encoder.config)
    for present, part in [
        (config.bilstm, "a BiLSTM"),
        (config.sequence_pooling != "cls" and "sequence_pooling" not in family.config_names, "mean pooling"),
        (config.causal and not family.causal_class, "a left-to-right model"),
        (
            config.table_width != config.width and "embedding_width" not in family.config_names,
            "narrow embeddings",
        ),
        (config.features not in ((), (config.layers,)), "a head on other layers than the last"),
        (config.causal and "sequence" in network.heads, "a head on a left-to-right model's last token"),
    ]:
        require(
            not present,
            f"transformers' {family.class_prefix} cannot express {part}. Use this model in bertjax.",
        )


def _pretraining_class(family: Family, heads: list[str], causal: bool) -> str:
    return {
        (): "Model",
        ("mlm",): str(family.causal_class) if causal else "ForMaskedLM",
        ("nsp",): "ForNextSentencePrediction",
        ("mlm", "nsp"): "ForPreTraining",
    }[tuple(sorted(heads))]


def _task_settings(task: TaskConfig, mark: int) -> dict[str, Any]:
    elsewhere = "labels", "shift", "scale", "gives_logit", "score_function"
    own = {name: value for name, value in asdict(task).items() if name not in elsewhere}
    settings: dict[str, Any] = {OWN_KEY: {"head": mark, "task": own}}
    labels = task.labels or (("value",) if task.kind in ("regress", "rerank") else ())
    if labels:
        settings["id2label"] = dict(enumerate(labels))
        settings["label2id"] = {label: number for number, label in enumerate(labels)}
    if task.kind in PROBLEM_TYPES and not task.gives_logit:
        settings["problem_type"] = PROBLEM_TYPES[task.kind]
    if task.score_function:
        settings["sentence_transformers"] = {"activation_fn": task.score_function}
    return settings
