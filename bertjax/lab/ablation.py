"""ablate: every arm of a study, over the same seeds."""

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from etils.epath import Path

from bertjax.bert import Bert, load
from bertjax.config.keywords import Stated, takes
from bertjax.config.merit import merit
from bertjax.config.settings import AblateSettings
from bertjax.errors import require
from bertjax.lab import trials
from bertjax.lab.arms import FINETUNING, Table, arms_of
from bertjax.lab.report import report
from bertjax.lab.results import Results, compare
from bertjax.lab.study import OF_MACHINES, Study, without_names
from bertjax.messages import log
from bertjax.model.activations import Activation, activation_name, get_activation
from bertjax.storage import resuming, runs
from bertjax.system import hosts, runtime
from bertjax.system.files import PathLike, as_path, replace_text, write_json
from bertjax.training import checkpoint
from bertjax.training.reporting.metrics import read_result
from bertjax.workflows.corpora import open_corpus
from bertjax.workflows.pretraining import recipe_for, with_named_activation


@dataclass(frozen=True)
class _Ablate(AblateSettings):
    study: PathLike | Table
    """A built-in one's name, a TOML file, or a dict of each arm's settings."""
    corpus: Any
    """As for `pretrain`. For the "finetuning" study, a model."""
    _: KW_ONLY
    out: PathLike
    """The study's folder."""
    tasks: Table | None = None
    """Each task's arguments to `finetune` under a name, which is also its `task` by default."""
    init: PathLike | Bert | None = None
    """A model whose weights each run starts from."""
    activation: str | Activation | None = None  # type: ignore[assignment]


@takes(_Ablate)
def ablate(call: _Ablate, given: Stated) -> Results:
    """Run a study, or resume the one that is in `out`. Its settings hold wherever an arm is silent."""
    study, corpus, init = call.study, call.corpus, call.init
    stated, folder = with_named_activation(given), as_path(call.out)
    grid = isinstance(study, str) and study == FINETUNING
    runtime.set_up()
    hosts.connect(stated)
    with runs.claimed(folder, trials.MANIFEST):
        stored = hosts.on_first(
            lambda: trials.read_study_manifest(folder) if trials.is_study(folder) else None
        )
        common = resuming.stated_in(stored["settings"]) | stated if stored else stated
        settings, model = AblateSettings.given(common), corpus if grid else init
        start = None if model is None else hosts.together(lambda: load(model))
        arms = arms_of(study, recipe_for(settings, start).model)
        _require_own_names([given, *(arm.pretrain for arm in arms.values())])
        running = Study(
            folder, arms, dict(call.tasks or {}), common, start, stored or {"arms": {}, "tasks": {}}
        )
        if grid:
            require(len(running.tasks) == 1, "the finetuning study needs one --task.")
            _refuse_pretraining_settings(settings, init)
        else:
            for name in arms:  # So that a mistake shows before any text is prepared.
                running.recipe(name)
            kept = start.tokenizer if start and not settings.new_vocabulary else None
            running.text = open_corpus(corpus, folder, init, kept, shared=True)
        seeds = list(range(settings.seed, settings.seed + (settings.seeds or (1 if grid else 3))))
        seeds = stored["seeds"] if stored and not stated.keys() & {"seed", "seeds"} else seeds
        name = "Study" if isinstance(study, Mapping) else as_path(study).stem
        manifest = {"name": name, "seeds": seeds, "target_loss": settings.target_loss} | running.described()
        if stored:
            changes = running.changes(manifest)
            require(not changes, f"{folder} was started with {'; '.join(changes[:4])}. Use another --out.")
            manifest = stored | manifest | {"seeds": sorted({*stored["seeds"], *seeds})}
        manifest |= {
            "format_version": trials.FORMAT_VERSION,
            "settings": resuming.to_keep(without_names(common, "seeds")),
        }
        hosts.on_first(lambda: write_json(folder / trials.MANIFEST, manifest))
        for number, (seed, arm) in enumerate(((seed, arm) for seed in seeds for arm in arms), 1):
            running.run(arm, seed, f"{arm}, seed {seed} ({number} of {len(seeds) * len(arms)})")
            if grid:
                hosts.on_first(lambda: _keep_best(folder, manifest))
        hosts.on_first(lambda: _write_results(folder))
    return compare(folder)


def _require_own_names(statements: list[dict[str, Any]]) -> None:
    """Functions that one factory has made share a name, and runs know an activation only by that."""
    given = [statement["activation"] for statement in statements if statement.get("activation") is not None]
    before = {name: get_activation(name) for name in given if isinstance(name, str)}
    for function in (activation for activation in given if not isinstance(activation, str)):
        name = activation_name(function)
        require(
            before.setdefault(name, function) is function,
            f"two activations are named {name}. Give each its own name with bertjax.register_activation.",
        )


def _refuse_pretraining_settings(settings: AblateSettings, init: object) -> None:
    allowed, defaults = OF_MACHINES | {"seed", "seeds"}, vars(AblateSettings())
    stated = [
        name for name, value in vars(settings).items() if name not in allowed and value != defaults[name]
    ]
    if init is not None:
        stated.append("init")
    require(not stated, f"the finetuning study pretrains nothing, so it takes no {', '.join(stated)}.")


def _keep_best(folder: Path, manifest: dict[str, Any]) -> None:
    """Of the finished runs, only the best keeps its weights."""
    (task,), scores = manifest["tasks"], {}
    for arm in manifest["arms"]:
        for seed in manifest["seeds"]:
            run = trials.run_folder(folder, arm, seed, task)
            if "scored_on" in (read_result(run) or {}) and checkpoint.latest_step(run):
                scores[run] = merit(*next(iter(trials.read_run(run)[1].scores.items())))
    best = max(scores, key=scores.__getitem__, default=None)
    for run in scores.keys() - {best}:
        checkpoint.discard(run)
    if best:
        write_json(folder / trials.MANIFEST, manifest | {"best": os.fspath(best.relative_to(folder))})


def _write_results(folder: Path) -> None:
    replace_text(folder / "results.csv", report(folder, out=folder / "report.html").csv())
    log.info("\nWrote report.html and results.csv in %s.", folder)
