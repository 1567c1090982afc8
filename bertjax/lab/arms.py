"""What a study compares. The first arm is the baseline."""

import itertools
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from bertjax.config.schema import ModelConfig
from bertjax.errors import UsageError, require
from bertjax.system.files import PathLike, as_path

Table = Mapping[str, Mapping[str, Any]]
"""Settings by name: of arms, or of tasks."""
MAX_ARMS = 200
FINETUNING = "finetuning"
"""The study that starts from a model, and pretrains nothing."""
_MIXES = (80, 10, 10), (100, 0, 0), (80, 0, 20), (80, 20, 0), (0, 20, 80), (0, 0, 100)


def _sizes(model: ModelConfig) -> Table:
    factors = (1, 1), (0.5, 1), (2, 1), (1, 0.5), (1, 2), (2, 2)
    shapes = [(max(int(model.layers * deep), 1), int(model.width * wide)) for deep, wide in factors]
    return {f"L{layers}-H{width}": {"layers": layers, "width": width} for layers, width in shapes}


def _grid(model: ModelConfig) -> Table:
    # The second rates are those over which the released small models were tuned.
    rates = (5e-5, 3e-5, 2e-5) if model.width >= 768 else (3e-4, 1e-4, 5e-5, 3e-5)
    return {
        f"lr{lr:g}-batch{size}-epochs{epochs}": {"finetune": {"lr": lr, "batch_size": size, "epochs": epochs}}
        for lr, size, epochs in itertools.product(rates, (32, 16), (3, 2, 4))
    }


STUDIES: dict[str, Callable[[ModelConfig], Table]] = {
    "activations": lambda _: {
        name: {"activation": name, "diagnostics": True}
        for name in ("gelu", "relu", "leaky_relu", "tanh", "sigmoid")
    },
    "objectives": lambda _: {
        "mlm+nsp": {"objective": "mlm+nsp", "drills": False},
        "no-nsp": {"objective": "mlm"},
        "ltr": {"objective": "ltr"},
        "ltr+bilstm": {"pretrained": "ltr", "finetune": {"bilstm": True}},
    },
    "masking": lambda _: {
        "-".join(map(str, mix)): {"mask_mix": [percent / 100 for percent in mix]} for mix in _MIXES
    },
    "sizes": _sizes,
    FINETUNING: _grid,
}
"""Each gives its arms, from the model that the other settings describe."""


@dataclass(frozen=True)
class Arm:
    pretrain: dict[str, Any]
    finetune: dict[str, Any] = field(default_factory=dict)
    pretrained: str | None = None
    """An earlier arm, whose pretrained models this one fine-tunes."""


def arms_of(study: PathLike | Table, model: ModelConfig) -> dict[str, Arm]:
    """From a name in `STUDIES`, a TOML file or a dict."""
    if isinstance(study, str) and study in STUDIES:
        study = STUDIES[study](model)
    table = study if isinstance(study, Mapping) else _read(study)
    require(0 < len(table) <= MAX_ARMS, f"a study must have between 1 and {MAX_ARMS} arms.")
    require_folder_names(table, "an arm")
    arms: dict[str, Arm] = {}
    for name, given in table.items():
        require(
            isinstance(given, Mapping) and isinstance(given.get("finetune", {}), Mapping),
            f"{name} must be an arm: a table of settings such as [wide] with width = 256 under it.",
        )
        settings = dict(given)
        arm = Arm(settings, dict(settings.pop("finetune", {})), settings.pop("pretrained", None))
        require(
            "seed" not in settings | arm.finetune, f"the arm {name} sets a seed, but all arms share theirs."
        )
        require(
            arm.pretrained is None or (arm.pretrained in list(arms) and not settings),
            f"in the arm {name}, `pretrained` must name an earlier arm, with only `finetune` beside it.",
        )
        source = arm.pretrained and (arms[arm.pretrained].pretrained or arm.pretrained)
        arms[name] = Arm(settings, arm.finetune, source)
    return arms


def _read(study: PathLike) -> Table:
    require(
        as_path(study).exists(),
        f"{os.fspath(study)} is neither a TOML file nor a study. The studies are {', '.join(STUDIES)}.",
    )
    try:
        return tomllib.loads(as_path(study).read_bytes().decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{os.fspath(study)} is not valid TOML in UTF-8: {error}.") from None


def require_folder_names(names: Iterable[str], what: str) -> None:
    seen = set()
    for name in names:
        require(
            isinstance(name, str) and re.fullmatch(r"\w[\w +=,.()-]{0,59}", name),
            f"{name!r} cannot name {what}, which becomes a folder. Use up to 60 letters, digits and + - . _",
        )
        require(name.casefold() not in seen, f"{name} names {what} twice, since some disks ignore case.")
        seen.add(name.casefold())
