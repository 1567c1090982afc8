"""bertjax: from raw text to a pretrained and fine-tuned BERT, on JAX."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0.dev0"

# Imported on first use, so that `bertjax --help` and `prepare` do not wait for JAX.
_HOMES = {
    "prepare": "workflows.preparation",
    "pretrain": "workflows.pretraining",
    "plan": "workflows.planning",
    "finetune": "workflows.finetuning",
    "predict": "workflows.prediction",
    "embed": "workflows.prediction",
    "evaluate": "workflows.evaluation",
    "train": "workflows.training",
    "ablate": "lab.ablation",
    "compare": "lab.results",
    "report": "lab.report",
    "workspace": "lab.notebooks",
    "load": "bert",
    "Bert": "bert",
    "register_activation": "model.activations",
    "get_activation": "model.activations",
    "register_task": "tasks.catalog",
    "get_task": "tasks.catalog",
    "Encoder": "model.encoder",
    "Network": "model.heads",
    "Noise": "model.dropout",
    "Corpus": "data.corpus",
    "Rows": "data.rows",
    "make_optimizer": "training.optimizer",
    "Tokenizer": "tokenizer",
    "model_config": "presets",
    "ModelConfig": "config",
    "OptimizerConfig": "config",
    "RowConfig": "config",
    "Inputs": "batch",
    "UsageError": "errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bertjax' has no attribute {name!r}")
    return getattr(import_module(f"bertjax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
