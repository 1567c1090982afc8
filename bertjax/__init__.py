"""bertjax: from raw text to a pretrained and fine-tuned BERT, on JAX."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0.dev0"

if TYPE_CHECKING:
    from bertjax.batch import Inputs as Inputs
    from bertjax.batch import Targets as Targets
    from bertjax.bert import Bert as Bert
    from bertjax.bert import load as load
    from bertjax.config.defaults import model_config as model_config
    from bertjax.config.schema import ModelConfig as ModelConfig
    from bertjax.config.schema import OptimizerConfig as OptimizerConfig
    from bertjax.config.schema import RowConfig as RowConfig
    from bertjax.data.corpus.prepared import Corpus as Corpus
    from bertjax.data.finetuning.examples import Example as Example
    from bertjax.data.finetuning.units import Unit as Unit
    from bertjax.data.pretraining.rows import PackedRows as PackedRows
    from bertjax.errors import UsageError as UsageError
    from bertjax.lab.ablation import ablate as ablate
    from bertjax.lab.notebooks import workspace as workspace
    from bertjax.lab.report import report as report
    from bertjax.lab.results import Results as Results
    from bertjax.lab.results import compare as compare
    from bertjax.model.activations import get_activation as get_activation
    from bertjax.model.activations import register_activation as register_activation
    from bertjax.model.dropout import Noise as Noise
    from bertjax.model.encoder import Encoder as Encoder
    from bertjax.model.network import Network as Network
    from bertjax.objectives.base import Objective as Objective
    from bertjax.objectives.batches import Rows as Rows
    from bertjax.objectives.catalog import register_objective as register_objective
    from bertjax.tasks.base import Encoded as Encoded
    from bertjax.tasks.base import LabelledTask as LabelledTask
    from bertjax.tasks.catalog import get_task as get_task
    from bertjax.tasks.catalog import register_task as register_task
    from bertjax.tasks.sequence import SequenceTask as SequenceTask
    from bertjax.tokenization.tokenizer import Tokenizer as Tokenizer
    from bertjax.workflows.evaluation import evaluate as evaluate
    from bertjax.workflows.finetuning import finetune as finetune
    from bertjax.workflows.own_model import make_optimizer as make_optimizer
    from bertjax.workflows.own_model import train as train
    from bertjax.workflows.planning import plan as plan
    from bertjax.workflows.prediction import embed as embed
    from bertjax.workflows.prediction import predict as predict
    from bertjax.workflows.preparation import prepare as prepare
    from bertjax.workflows.pretraining import pretrain as pretrain
else:
    # The same names, imported on first use, so that `bertjax --help` and `prepare` do not wait for JAX.
    _HOMES = {
        "prepare": "workflows.preparation",
        "pretrain": "workflows.pretraining",
        "plan": "workflows.planning",
        "finetune": "workflows.finetuning",
        "predict": "workflows.prediction",
        "embed": "workflows.prediction",
        "evaluate": "workflows.evaluation",
        "train": "workflows.own_model",
        "make_optimizer": "workflows.own_model",
        "ablate": "lab.ablation",
        "compare": "lab.results",
        "Results": "lab.results",
        "report": "lab.report",
        "workspace": "lab.notebooks",
        "load": "bert",
        "Bert": "bert",
        "register_activation": "model.activations",
        "get_activation": "model.activations",
        "register_task": "tasks.catalog",
        "get_task": "tasks.catalog",
        "LabelledTask": "tasks.base",
        "Encoded": "tasks.base",
        "SequenceTask": "tasks.sequence",
        "Example": "data.finetuning.examples",
        "Unit": "data.finetuning.units",
        "register_objective": "objectives.catalog",
        "Objective": "objectives.base",
        "PackedRows": "data.pretraining.rows",
        "Encoder": "model.encoder",
        "Network": "model.network",
        "Noise": "model.dropout",
        "Corpus": "data.corpus.prepared",
        "Rows": "objectives.batches",
        "Tokenizer": "tokenization.tokenizer",
        "model_config": "config.defaults",
        "ModelConfig": "config.schema",
        "OptimizerConfig": "config.schema",
        "RowConfig": "config.schema",
        "Inputs": "batch",
        "Targets": "batch",
        "UsageError": "errors",
    }
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'bertjax' has no attribute {name!r}")
        return getattr(import_module(f"bertjax.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
