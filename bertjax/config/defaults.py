"""Sizes, and the defaults that follow from a model's shape and a run's length."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from bertjax.config.keywords import Stated, takes
from bertjax.config.recipes import Recipe
from bertjax.config.schema import (
    HeadStart,
    Intervals,
    ModelConfig,
    OptimizerConfig,
    RowConfig,
    Size,
)
from bertjax.config.settings import FinetuneSettings, PretrainSettings, TrainSettings
from bertjax.errors import require
from bertjax.rounding import round_up

SIZES = {  # layers, width
    "tiny": (2, 128),
    "mini": (4, 256),
    "small": (4, 512),
    "medium": (8, 512),
    "base": (12, 768),
    "large": (24, 1024),
}
HEAD_WIDTH = 64
_SHAPE = ("layers", "width", "heads", "ffn_width")


@dataclass(frozen=True)
class _SizedModel(ModelConfig):
    size: Size = "tiny"
    """Gives the layers and the width, unless you state them."""


@takes(_SizedModel)
def model_config(call: _SizedModel, stated: Stated) -> ModelConfig:
    """A named size, with any field replaced. Unless stated, heads and feed-forward follow the width."""
    return _sized(call.size, stated)


def _sized(size: str, changes: dict[str, Any]) -> ModelConfig:
    require(size in SIZES, f"size must be one of {', '.join(SIZES)}, not {size!r}.")
    layers, width = SIZES[size]
    width = changes.get("width", width)
    heads = next(n for n in range(max(width // HEAD_WIDTH, 1), 0, -1) if width % n == 0)
    shape: dict[str, Any] = {"layers": layers, "width": width, "heads": heads, "ffn_width": 4 * width}
    if changes.get("family") == "modernbert":
        # With its gate, a block then has about as many weights as BERT's.
        shape |= {"ffn_width": round_up(8 * width // 3, min(width, 64)), "max_positions": 8192}
        shape |= {"norm_epsilon": 1e-5, "sequence_pooling": "mean"}
    return ModelConfig.given(shape | changes)


@dataclass(frozen=True)
class Method:
    """What `--recipe` names: the defaults that differ from the configs' own, which are the paper's."""

    defaults: dict[str, Any] = field(default_factory=dict)
    by_epochs: Callable[[float, int, bool], dict[str, Any]] = lambda *_: {}
    """More of them, from a run's epochs and steps, and whether it starts from trained weights."""
    head_start: HeadStart | None = None
    sampled_softmax: bool = False
    drills: bool = False


def _against_memorising(epochs: float, steps: int, pretrained: bool) -> dict[str, Any]:
    """Decay forgets within about ten epochs. It would also forget what pretrained weights know."""
    dropout = min(0.05 * math.log2(max(epochs / 4, 1)), 0.3)
    decay = 0.05 if pretrained else min(max(15 * epochs / steps, 0.05), 2)
    return {"dropout": round(dropout, 2), "weight_decay": round(decay, 2)}


RECIPES = {
    # No fused kernel has attention dropout.
    "standard": Method({"attention_dropout": 0.0}, head_start=HeadStart()),
    "paper": Method(),
    "fast": Method(
        {
            "optimizer": "muon",
            "embedding_rate": 0.25,
            "position_rate": 0.1,
            "mask_rate": 0.35,
            "attention_dropout": 0.0,
        },
        _against_memorising,
        HeadStart(),
        sampled_softmax=True,
        drills=True,
    ),
}


class Needs(NamedTuple):
    """What a run's objectives ask of its model and its rows."""

    objective: str
    pairs: bool
    pooler: bool
    causal: bool


def make_recipe(
    settings: PretrainSettings,
    needs: Needs,
    start: ModelConfig | None,
    vocab_size: int | None = None,
    tokens: float = math.inf,
    taught: bool = False,
) -> Recipe:
    """`start` is the model whose weights the run begins with. `vocab_size` and `tokens` are the corpus's."""
    require(start or not settings.new_vocabulary, "--new-vocabulary needs --init, the model to move.")
    method, steps = RECIPES[settings.recipe], settings.steps
    # A short run gains more from many small steps than from the paper's 256 rows.
    batch_size = settings.batch_size or (32, 64, 128, 256)[bisect_left((25_000, 50_000, 100_000), steps)]
    phase2: tuple[int, ...] = ()
    seen: float = steps * batch_size * settings.seq_len
    if length := settings.phase2_seq_len:
        last, last_batch = (
            settings.phase2_steps or max(steps // 10, 1),
            settings.phase2_batch_size or batch_size,
        )
        phase2, seen = (length, last, last_batch), seen + last * (last_batch * length - seen / steps)
    stated = {name: value for name, value in vars(settings).items() if value is not None}
    values = method.defaults | method.by_epochs(seen / tokens, steps, bool(start)) | stated

    model = _model(settings, _for(ModelConfig, {"vocab_size": vocab_size} | values), needs, start)
    compares = needs.pairs and needs.pooler and not needs.causal
    require(compares or not settings.drills, "--drills needs pairs of texts. Use --objective mlm+nsp.")
    drills = {"drills": method.drills and compares and not start}
    rows = RowConfig.given(drills | _for(RowConfig, values) | {"objective": needs.objective})
    rate = _peak_rate(values.get("optimizer"), model, steps, bool(start))
    defaults = {"lr": rate, "warmup_steps": min(steps // 10, 10_000)}
    optimizer = OptimizerConfig.given(defaults | _for(OptimizerConfig, values))
    candidates = values.get("candidates", _candidates(model) if method.sampled_softmax and not taught else 0)
    candidates = candidates if candidates < model.vocab_size else 0
    head_start = None if start else method.head_start
    return Recipe(model, rows, optimizer, batch_size, head_start, candidates, *phase2)


def _candidates(model: ModelConfig) -> int:
    """A wider model can afford more. 0 if sampling would save little."""
    size = 128 * math.ceil(max(8 * model.width, model.vocab_size / 16, 1024) / 128)
    return size if 2 * size <= model.vocab_size else 0


def finetune_model(settings: FinetuneSettings, start: ModelConfig, pooled: bool) -> ModelConfig:
    """`pooled` says whether the task has one output for a whole sequence. `outputs` is left to set."""
    features = start.layer_numbers(settings.features)
    usual = ModelConfig.dropout if start.width > SIZES["tiny"][1] else 0.0  # So narrow a model underfits.
    dropout = usual if settings.dropout is None else settings.dropout
    attention_dropout = settings.dropout if settings.attention_dropout is None else settings.attention_dropout
    return replace(
        start,
        dropout=dropout,
        attention_dropout=attention_dropout or 0.0,
        head_dropout=start.head_dropout if settings.dropout is None else None,
        pooler=pooled and not settings.bilstm and features in ((), (start.layers,)),
        bilstm=settings.bilstm,
        features=features,
    )


def finetune_optimizer(settings: FinetuneSettings, model: ModelConfig, steps: int) -> OptimizerConfig:
    # Through the rates that suit the released models: 3e-4 for tiny, 3e-5 for base and 2e-5 for large.
    rate = 1e-3 if model.features else float(f"{min(3e-4 * (128 / model.width) ** 1.3, 1e-3):.1g}")
    frozen = ("encoder.embeddings.", "encoder.layers.") if model.features else ()
    defaults = {"steps": steps, "lr": rate, "warmup_steps": steps // 10, "frozen": frozen}
    return OptimizerConfig.given(defaults | _for(OptimizerConfig, vars(settings)))


def finetuning_intervals(settings: FinetuneSettings, steps_per_epoch: int) -> Intervals:
    return Intervals(
        log_every=settings.log_every or _log_every(steps_per_epoch * settings.epochs),
        eval_every=steps_per_epoch,
        save_every=settings.save_every,
        save_minutes=settings.save_minutes,
        keep=2,
        profile=settings.profile,
        diagnostics=settings.diagnostics,
    )


def pretraining_intervals(settings: PretrainSettings) -> Intervals:
    steps = settings.steps
    return Intervals(
        log_every=settings.log_every or _log_every(steps),
        eval_every=settings.eval_every or _clip(steps // 10, 500, 10_000),
        save_every=settings.save_every or _clip(steps // 10, 100, 10_000),
        save_minutes=settings.save_minutes,
        keep=settings.keep,
        profile=settings.profile,
        diagnostics=settings.diagnostics,
    )


def own_model_intervals(settings: TrainSettings) -> Intervals:
    steps, every = settings.steps, settings.eval_every or max(settings.steps // 10, 1)
    return pretraining_intervals(
        PretrainSettings(steps=steps, eval_every=every, save_every=steps, diagnostics=settings.diagnostics)
    )


def held_out_sample(settings: PretrainSettings, batch_size: int) -> tuple[int, int]:
    """Rows to score along the way, and at the end: many, yet cheap beside the training."""
    interim = settings.eval_rows or 1024
    return interim, settings.eval_rows or max(interim, settings.steps * batch_size // 10)


def _log_every(steps: int) -> int:
    return _clip(steps // 100, _clip(steps // 10, 1, 10), 100)


def _clip(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


def _for(config: type, values: dict[str, Any]) -> dict[str, Any]:
    """Those that are fields of `config`, and are not left open."""
    return {field.name: values[field.name] for field in fields(config) if values.get(field.name) is not None}


def _peak_rate(optimizer: str | None, model: ModelConfig, steps: int, pretrained: bool) -> float:
    """The paper's 1e-4 for base over a million steps; more for narrower models and shorter runs."""
    short_run = min(max(1_000_000 / steps, 1) ** 0.1, 5 / 3)
    rate = min(max(1e-4 * 768 / model.width * short_run, 1e-4), 2e-3)
    if optimizer == "lamb":
        # You et al. give 6.25e-4 for a million steps, and double it for a quarter as many larger ones.
        rate = min(0.625 / steps**0.5, 1e-2)
    if optimizer == "muon":
        # Its steps have one size at any width, but those of many layers add up.
        rate = 0.012 * min(1000 / steps, 1) ** 0.25 * min(4 / model.layers, 1) ** 0.5
    if pretrained:  # The full rate would undo much of what they know.
        rate *= 0.03 if optimizer == "muon" else 0.3
    return float(f"{rate:.2g}")


def _model(
    settings: PretrainSettings, changes: dict[str, Any], needs: Needs, start: ModelConfig | None
) -> ModelConfig:
    changes |= {"causal": needs.causal, "pooler": needs.pooler}
    if settings.dropout is not None:
        changes.setdefault("attention_dropout", settings.dropout)
    longest = max(settings.seq_len, settings.phase2_seq_len or 0)
    if start is None:
        new = _sized(settings.size or "tiny", changes)
        return replace(new, max_positions=max(new.max_positions, longest))

    family = changes.setdefault("family", start.family)
    require(
        family == start.family, f"the --init model is a {start.family}, not a {family}. Leave out --family."
    )
    start = replace(start, layers=settings.layers or start.layers)
    asked = _sized(settings.size, changes) if settings.size else replace(start, **changes)
    for name in _SHAPE:
        require(
            getattr(asked, name) == getattr(start, name),
            f"the --init model has {name}={getattr(start, name)}, not {getattr(asked, name)}. "
            "Only --layers can change its shape: leave out --size and the shape's other flags.",
        )
    require(
        longest <= start.max_positions,
        f"seq_len {longest} is more than the {start.max_positions} positions of the --init model.",
    )
    require(
        not needs.pairs or start.type_vocab_size > 1,
        "the --init model has one segment type, so it cannot take pairs. Use --objective mlm.",
    )
    return replace(start, **changes, outputs=0, bilstm=False, features=())
