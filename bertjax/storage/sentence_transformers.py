"""The files that sentence-transformers keeps beside a model, in both directions."""

from typing import Any

import numpy as np
from etils.epath import Path
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from bertjax.errors import UsageError, require
from bertjax.model.embedder import Embedder, Projection
from bertjax.system.files import read_json, read_settings, write_json

POOLINGS = {  # Their names, in the order in which several stand side by side, and their older keys.
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ACTIVATIONS = {  # ours: their class in torch.nn.modules
    None: "linear.Identity",
    "tanh": "activation.Tanh",
    "relu": "activation.ReLU",
    "gelu": "activation.GELU",
    "silu": "activation.SiLU",
    "sigmoid": "activation.Sigmoid",
}
_PLAIN_ENCODER = {"transformer_task": "feature-extraction", "module_output_name": "token_embeddings"}
_PLAIN_ENCODER_LACKS = "processing_kwargs", "query_length", "document_length", "query_expansion"
_MODULES, _ENCODER, _GENERAL = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)


def read_embedder(model: object, folder: Path) -> Embedder | None:
    if not (folder / _MODULES).exists():
        return None
    try:
        return _read(folder)
    except (UsageError, OSError, KeyError, TypeError, SafetensorError) as error:
        reason = error if isinstance(error, UsageError) else f"they are damaged ({error!r:.200})."
        return Embedder(fault=f"bertjax cannot follow the sentence-transformers modules of {model}: {reason}")


def _read(folder: Path) -> Embedder | None:
    modules = read_json(folder / _MODULES, list)
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if kinds == ["Transformer"]:  # A cross-encoder.
        return None
    normalize = kinds[-1:] == ["Normalize"]
    dense = modules[2 : len(modules) - normalize]
    require(
        kinds == ["Transformer", "Pooling", *["Dense"] * len(dense), *(["Normalize"] if normalize else [])],
        f"they are {', '.join(kinds)}, and not a Transformer, Pooling, any Dense layers and a Normalize.",
    )
    encoder, general = read_settings(folder / _ENCODER), read_settings(folder / _GENERAL)
    for name, plain in (_PLAIN_ENCODER | dict.fromkeys(_PLAIN_ENCODER_LACKS)).items():
        require((encoder.get(name) or plain) == plain, f"{_ENCODER} has {name} {encoder.get(name)}.")
    pooling = read_json(folder / modules[1]["path"] / "config.json")
    return Embedder(
        poolings=_poolings(pooling),
        projections=tuple(_projection(folder / module["path"]) for module in dense),
        normalize=normalize,
        max_len=(encoder.get("tokenizer_args") or {}).get("model_max_length", encoder.get("max_seq_length")),
        lowercase=bool(encoder.get("do_lower_case")),
        prompts=general.get("prompts") or {},
        default_prompt=general.get("default_prompt_name"),
        pools_prompt=pooling.get("include_prompt", True),
        truncate=general.get("truncate_dim"),
        similarity=general.get("similarity_fn_name") or "cosine",
    )


def _poolings(settings: dict[str, Any]) -> tuple[str, ...]:
    names = settings.get("pooling_mode") or [name for name, key in POOLINGS.items() if settings.get(key)]
    names = (names,) if isinstance(names, str) else tuple(names) or ("mean",)
    require(set(names) <= POOLINGS.keys(), f"the pooling is {', '.join(names)}.")
    return names


def _projection(folder: Path) -> Projection:
    settings = read_json(folder / "config.json")
    ends = {settings.get(f"module_{end}_name") or "sentence_embedding" for end in ("input", "output")}
    require(
        ends == {"sentence_embedding"} and not settings.get("use_residual"),
        f"{folder.name} is not a plain dense layer on the text's vector.",
    )
    function = settings.get("activation_function", "Tanh").rpartition(".")[2]
    known = {theirs.rpartition(".")[2]: ours for ours, theirs in _ACTIVATIONS.items()}
    require(function in known, f"{folder.name} has the activation {function}.")
    require(
        (folder / "model.safetensors").exists(),
        f"{folder.name} has no model.safetensors, and bertjax opens no pickle. Save the model again with "
        "sentence-transformers.",
    )
    tensors = safetensors.load((folder / "model.safetensors").read_bytes())
    weight = tensors["linear.weight"].astype(np.float32)
    bias = tensors.get("linear.bias", np.zeros(len(weight))).astype(np.float32)
    return Projection(weight, bias, known[function])


def write_embedder(embedder: Embedder, width: int, longest: int, folder: Path) -> None:
    """In the format from before sentence-transformers 5.4, which more servers read."""
    require(not embedder.fault, f"{embedder.fault} An export would give other vectors.")
    kinds = ["Transformer", "Pooling", *["Dense"] * len(embedder.projections)]
    kinds += ["Normalize"] if embedder.normalize else []
    paths = [f"{number}_{kind}" if number else "" for number, kind in enumerate(kinds)]
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (kind, path) in enumerate(zip(kinds, paths, strict=True))
    ]
    write_json(folder / _MODULES, modules)
    length = embedder.max_len or longest
    write_json(folder / _ENCODER, {"max_seq_length": length, "do_lower_case": embedder.lowercase})
    general: dict[str, Any] = {
        "prompts": embedder.prompts,
        "default_prompt_name": embedder.default_prompt,
        "similarity_fn_name": embedder.similarity,
    }
    write_json(
        folder / _GENERAL, general | ({"truncate_dim": embedder.truncate} if embedder.truncate else {})
    )

    pooling: dict[str, Any] = {key: name in embedder.poolings for name, key in POOLINGS.items()}
    if _poolings(pooling) != embedder.poolings:  # The older keys cannot give another order.
        pooling = {"pooling_mode": embedder.poolings}
    pooling |= {"word_embedding_dimension": width, "include_prompt": embedder.pools_prompt}
    write_json(folder / paths[1] / "config.json", pooling)
    for path, (weight, bias, activation) in zip(paths[2:], embedder.projections, strict=False):
        shape = {"in_features": weight.shape[1], "out_features": len(weight), "bias": True}
        function = f"torch.nn.modules.{_ACTIVATIONS[activation]}"
        write_json(folder / path / "config.json", shape | {"activation_function": function})
        tensors = {"linear.weight": weight, "linear.bias": bias}
        (folder / path / "model.safetensors").write_bytes(safetensors.save(tensors, {"format": "pt"}))
