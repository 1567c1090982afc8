"""The families by name."""

from bertjax.config.schema import ModelConfig
from bertjax.errors import require
from bertjax.model.families.base import Family
from bertjax.model.families.bert import BertFamily

FAMILIES: dict[str, Family] = {"bert": BertFamily()}


def family_of(config: ModelConfig) -> Family:
    require(config.family in FAMILIES, f"family must be one of {', '.join(FAMILIES)}, not {config.family!r}.")
    return FAMILIES[config.family]
