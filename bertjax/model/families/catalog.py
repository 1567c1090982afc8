"""The families by name."""

from bertjax.config.schema import ModelConfig
from bertjax.errors import require
from bertjax.model.families.base import Family
from bertjax.model.families.bert import BertFamily
from bertjax.model.families.bert_relatives import Camembert, DistilBert, Electra, Roberta, XlmRoberta
from bertjax.model.families.modernbert import ModernBert

FAMILIES: dict[str, Family] = {
    family.model_type: family()
    for family in (BertFamily, Roberta, XlmRoberta, Camembert, DistilBert, Electra, ModernBert)
}


def family_of(config: ModelConfig) -> Family:
    require(config.family in FAMILIES, f"family must be one of {', '.join(FAMILIES)}, not {config.family!r}.")
    return FAMILIES[config.family]
