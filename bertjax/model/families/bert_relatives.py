"""Encoders that have BERT's layers under other names, with other embeddings and heads."""

from typing import ClassVar

import numpy as np

from bertjax.config.schema import ModelConfig
from bertjax.errors import require
from bertjax.model.families.base import Json, Tensors
from bertjax.model.families.bert import ENCODER_NAMES, TASK_NAMES, BertFamily

_POSITIONS, _TOKENS = "embeddings.position_embeddings.weight", "embeddings.word_embeddings.weight"
_TWO_LAYER_CLASSIFIER = {"encoder.pooler": "classifier.dense", "heads.sequence.dense": "classifier.out_proj"}


class Roberta(BertFamily):
    """Liu et al. 2019. In transformers its positions count from one past the padding token's id."""

    model_type, class_prefix, encoder_prefix = "roberta", "Roberta", "roberta."
    usual_objective, word_activation, causal_class = "mlm", "gelu", "ForCausalLM"
    module_names: ClassVar = (
        ENCODER_NAMES
        | TASK_NAMES
        | {
            "encoder.pooler": "pooler.dense",
            "heads.mlm": "lm_head",
            "heads.mlm.dense": "lm_head.dense",
            "heads.mlm.norm": "lm_head.layer_norm",
        }
    )
    class_names: ClassVar = {"ForSequenceClassification": _TWO_LAYER_CLASSIFIER}
    config_defaults: ClassVar = {"pad_token_id": 1, "max_position_embeddings": 512}
    tied_weights: ClassVar = {"lm_head.decoder.weight": _TOKENS, "lm_head.decoder.bias": "lm_head.bias"}

    def reads_segments(self, config: ModelConfig) -> bool:
        return config.type_vocab_size > 1

    def after_reading(self, settings: Json, tensors: Tensors) -> None:
        require(isinstance(settings["pad_token_id"], int), "a RoBERTa's config.json needs a pad_token_id.")
        skipped = settings["pad_token_id"] + 1
        settings["max_position_embeddings"] -= skipped
        if _POSITIONS in tensors:
            tensors[_POSITIONS] = tensors[_POSITIONS][skipped:]

    def before_writing(self, settings: Json, tensors: Tensors) -> None:
        skipped = settings["pad_token_id"] + 1
        settings["max_position_embeddings"] += skipped
        tensors[_POSITIONS] = np.pad(tensors[_POSITIONS], [(skipped, 0), (0, 0)])


class XlmRoberta(Roberta):
    model_type, class_prefix = "xlm-roberta", "XLMRoberta"


class Camembert(Roberta):
    model_type, class_prefix = "camembert", "Camembert"


class DistilBert(BertFamily):
    """Sanh et al. 2019."""

    model_type, class_prefix, encoder_prefix = "distilbert", "DistilBert", "distilbert."
    usual_objective, pooler_activation, has_types, causal_class = "mlm", "relu", False, None
    activation_key, encoder_parts = "activation", ("embeddings.", "transformer.")
    module_names: ClassVar = TASK_NAMES | {
        "encoder.embeddings.tokens": "embeddings.word_embeddings",
        "encoder.embeddings.positions": "embeddings.position_embeddings",
        "encoder.embeddings.norm": "embeddings.LayerNorm",
        "encoder.layers.#.attention.query": "transformer.layer.#.attention.q_lin",
        "encoder.layers.#.attention.key": "transformer.layer.#.attention.k_lin",
        "encoder.layers.#.attention.value": "transformer.layer.#.attention.v_lin",
        "encoder.layers.#.attention.out": "transformer.layer.#.attention.out_lin",
        "encoder.layers.#.attention_norm": "transformer.layer.#.sa_layer_norm",
        "encoder.layers.#.up": "transformer.layer.#.ffn.lin1",
        "encoder.layers.#.down": "transformer.layer.#.ffn.lin2",
        "encoder.layers.#.output_norm": "transformer.layer.#.output_layer_norm",
        "heads.mlm": "vocab_projector",
        "heads.mlm.dense": "vocab_transform",
        "heads.mlm.norm": "vocab_layer_norm",
    }
    class_names: ClassVar = {
        "ForSequenceClassification": {"encoder.pooler": "pre_classifier"},
        "ForMultipleChoice": {"encoder.pooler": "pre_classifier"},
    }
    config_names: ClassVar = {
        "vocab_size": "vocab_size",
        "layers": "n_layers",
        "width": "dim",
        "heads": "n_heads",
        "ffn_width": "hidden_dim",
        "max_positions": "max_position_embeddings",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
        "head_dropout": "seq_classif_dropout",
    }
    config_defaults: ClassVar = {"n_layers": 6, "seq_classif_dropout": 0.2}
    tied_weights: ClassVar = {"vocab_projector.weight": _TOKENS}

    def before_writing(self, settings: Json, tensors: Tensors) -> None:
        if settings["seq_classif_dropout"] is None:
            settings["seq_classif_dropout"] = settings["dropout"]


class Electra(BertFamily):
    """Clark et al. 2020. A masked-word head is a generator's. A discriminator's head is not read."""

    model_type, class_prefix, encoder_prefix = "electra", "Electra", "electra."
    usual_objective, causal_class = "mlm", "ForCausalLM"
    word_activation = pooler_activation = "gelu"
    encoder_parts = "embeddings.", "embeddings_project.", "encoder."
    module_names: ClassVar = (
        ENCODER_NAMES
        | TASK_NAMES
        | {
            "encoder.embeddings.projection": "embeddings_project",
            "heads.mlm": "generator_lm_head",
            "heads.mlm.dense": "generator_predictions.dense",
            "heads.mlm.norm": "generator_predictions.LayerNorm",
        }
    )
    class_names: ClassVar = {
        "ForSequenceClassification": _TWO_LAYER_CLASSIFIER,
        "ForMultipleChoice": {"encoder.pooler": "sequence_summary.summary"},
    }
    config_names: ClassVar = BertFamily.config_names | {"embedding_width": "embedding_size"}
    config_defaults: ClassVar = {
        "embedding_size": 128,
        "hidden_size": 256,
        "num_attention_heads": 4,
        "intermediate_size": 1024,
    }
    plain_config: ClassVar = BertFamily.plain_config | {"summary_type": "first", "summary_activation": "gelu"}
    tied_weights: ClassVar = {"generator_lm_head.weight": _TOKENS}

    def before_writing(self, settings: Json, tensors: Tensors) -> None:
        settings["embedding_size"] = settings["embedding_size"] or settings["hidden_size"]
