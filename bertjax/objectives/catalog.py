"""The objectives by name. A run's are joined by plus signs, as in mlm+nsp."""

from dataclasses import replace

from bertjax.config.defaults import Needs
from bertjax.config.recipes import Phase, Recipe
from bertjax.config.schema import ModelConfig, RowConfig
from bertjax.errors import require
from bertjax.model.families.catalog import family_of
from bertjax.model.heads import HEADS
from bertjax.model.network import Network
from bertjax.model.sizing import muon_flops, step_work, with_teacher
from bertjax.objectives.base import Objective, WordObjective
from bertjax.objectives.drills.answers import Answers
from bertjax.objectives.drills.matches import Matches
from bertjax.objectives.drills.overlap import Overlap
from bertjax.objectives.left_to_right import LeftToRight
from bertjax.objectives.masked_words import MaskedWords
from bertjax.objectives.next_sentence import NextSentence
from bertjax.system.cost import Work

BUILT_IN: dict[str, type[Objective]] = {"mlm": MaskedWords, "nsp": NextSentence, "ltr": LeftToRight}
DEFAULT = "mlm+nsp"
DRILLS: dict[str, type[Objective]] = {
    "drill_answers": Answers,
    "drill_overlap": Overlap,
    "drill_matches": Matches,
}
"""In the order in which they draw: those that rewrite rows come first."""
HEADS.update({name: drill.make_head for name, drill in DRILLS.items()})
_registered: dict[str, type[Objective]] = {}


def register_objective(name: str, objective: type[Objective]) -> None:
    """Make the class `objective` usable by `name`, as in `objective="mlm+name"`.

    Register it again before you load or resume such a run.
    """
    require(
        isinstance(name, str) and name.isidentifier(), f"an objective's name must be a word, not {name!r}."
    )
    require(
        name in _registered or name not in (*BUILT_IN, *HEADS, "train"),
        f"{name} is a name that bertjax uses. Choose another.",
    )
    require(
        isinstance(objective, type) and issubclass(objective, Objective),
        f"{name} must be a subclass of bertjax.Objective.",
    )
    _registered[name] = objective
    if objective.head is None:
        HEADS[name] = objective.make_head


def objectives_in(names: str) -> dict[str, type[Objective]]:
    """By the name of the head that each trains."""
    known, found = BUILT_IN | _registered, {}
    for name in names.split("+"):
        require(
            name in known,
            f"objective must be one of {', '.join(known)}, or several joined by +, not {name!r}. For your "
            "own, call bertjax.register_objective, or name its module with --import.",
        )
        head = known[name].head or name
        require(head not in found, f"two objectives in {names} train the head {head}. Choose one.")
        found[head] = known[name]
    return found


def trained_in(rows: RowConfig) -> dict[str, type[Objective]]:
    """The objectives, and then any drills."""
    return objectives_in(rows.objective) | (DRILLS if rows.drills else {})


def is_own(objective: type[Objective]) -> bool:
    return objective not in (BUILT_IN | DRILLS).values()


def needs_of(names: str) -> Needs:
    objectives = objectives_in(names).values()
    return Needs(
        names,
        pairs=any(objective.pairs for objective in objectives),
        pooler=any(objective.pooled for objective in objectives),
        causal=any(objective.causal for objective in objectives),
    )


def objective_of(network: Network) -> str:
    """The objectives for which it has heads. One without any gets its family's usual ones."""
    own = [name for name in network.heads if name in _registered]
    if network.encoder.config.causal:
        return "+".join(["ltr", *own])
    built_in = [name for name in ("mlm", "nsp") if name in network.heads]
    usual = DEFAULT if built_in else family_of(network.encoder.config).usual_objective
    return "+".join(built_in + own) if own or built_in == ["mlm"] else usual


def work_of(model: ModelConfig, phase: Phase, teacher: ModelConfig | None = None) -> Work:
    """A step of the phase."""
    rows, objectives = phase.rows, trained_in(phase.rows).values()
    read = min(sum(objective.positions_read(rows) for objective in objectives), rows.seq_len)
    predicted = sum(
        objective.positions_read(rows) for objective in objectives if issubclass(objective, WordObjective)
    )
    work = step_work(model, phase.batch_size, rows.seq_len, read, predicted, phase.candidates)
    return with_teacher(work, teacher, predicted) if teacher else work


def works_of(recipe: Recipe, teacher: ModelConfig | None = None) -> list[Work]:
    """A step of each phase, with its optimizer's arithmetic."""
    works = [work_of(recipe.model, phase, teacher) for phase in recipe.phases]
    if recipe.optimizer.optimizer != "muon":
        return works
    return [replace(work, optimizer_flops=muon_flops(recipe.model)) for work in works]
