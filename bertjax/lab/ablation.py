"""ablate: every arm of a study, over the same seeds."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from typing import Any

from etils.epath import Path

from bertjax import hosts, resuming, reuse, runs, runtime
from bertjax.bert import Bert, load
from bertjax.config import ModelConfig, merit
from bertjax.data.corpus import Corpus
from bertjax.data.examples import fingerprint
from bertjax.errors import UsageError, require
from bertjax.files import PathLike, as_path, replace_text, write_json
from bertjax.lab import trials
from bertjax.lab.report import report
from bertjax.lab.results import Results, compare
from bertjax.lab.studies import FINETUNING, Arm, Table, arms_of, require_folder_names
from bertjax.messages import log
from bertjax.model.activations import activation_name, get_activation, sample_values
from bertjax.presets import Recipe
from bertjax.resuming import Json
from bertjax.settings import AblateSettings, FinetuneSettings, PretrainSettings, RunSettings
from bertjax.tokenizer import Tokenizer
from bertjax.training import checkpoint
from bertjax.training.loop import Diverged
from bertjax.training.metrics import read_result, save_result
from bertjax.workflows.corpora import open_corpus
from bertjax.workflows.examples import read_examples, task_from_settings
from bertjax.workflows.finetuning import finetune
from bertjax.workflows.pretraining import activation_for, recipe_for, run_pretraining, stated_with_activation
from bertjax.workflows.starts import weights_fingerprint

_SCORES_IN_A_RUN = 5
_OF_MACHINES = {each.name for each in fields(RunSettings)}


def ablate(
    study: PathLike | Table,
    corpus: Any,
    *,
    out: PathLike,
    tasks: Table | None = None,
    init: PathLike | Bert | None = None,
    **settings: Any,
) -> Results:
    """Run a study in the folder `out`, or resume the one that is there.

    `study` is a built-in one's name, a TOML file, or a dict of each arm's settings. For "finetuning",
    `corpus` is a model. `tasks` gives each task's arguments to `finetune` under a name, which is also its
    `task` by default. `settings` are the fields of `AblateSettings`, and hold wherever an arm is silent.
    """
    stated, folder = stated_with_activation(settings, AblateSettings), as_path(out)
    grid = isinstance(study, str) and study == FINETUNING
    runtime.set_up()
    hosts.connect(stated)
    with runs.claimed(folder, trials.MANIFEST), reuse.between_runs():
        stored = hosts.on_first(
            lambda: trials.read_study_manifest(folder) if trials.is_study(folder) else None
        )
        common = resuming.stated_in(stored["settings"], AblateSettings) | stated if stored else stated
        chosen, given = AblateSettings.given(common), corpus if grid else init
        start = None if given is None else hosts.together(lambda: load(given))
        arms = arms_of(study, recipe_for(chosen, start).model)
        _require_own_names([settings, *(each.pretrain for each in arms.values())])
        job = _Study(folder, arms, dict(tasks or {}), common, start, stored or {"arms": {}, "tasks": {}})
        if grid:
            require(len(job.tasks) == 1, "the finetuning study needs one --task.")
            _refuse_pretraining_settings(chosen, init)
        else:
            for name in arms:  # So that a mistake shows before any text is prepared.
                job.recipe(name)
            job.text = open_corpus(corpus, folder, init, start.tokenizer if start else None, shared=True)
        seeds = list(range(chosen.seed, chosen.seed + (chosen.seeds or (1 if grid else 3))))
        seeds = stored["seeds"] if stored and not stated.keys() & {"seed", "seeds"} else seeds
        name = "Study" if isinstance(study, Mapping) else as_path(study).stem
        manifest = {"name": name, "seeds": seeds, "target_loss": chosen.target_loss} | job.described()
        if stored:
            changes = job.changes(manifest)
            require(not changes, f"{folder} was started with {'; '.join(changes[:4])}. Use another --out.")
            manifest = stored | manifest | {"seeds": sorted({*stored["seeds"], *seeds})}
        manifest |= {
            "format_version": trials.FORMAT_VERSION,
            "settings": resuming.to_keep(_without(common, "seeds")),
        }
        hosts.on_first(lambda: write_json(folder / trials.MANIFEST, manifest))
        for number, (seed, arm) in enumerate(((seed, arm) for seed in seeds for arm in arms), 1):
            job.run(arm, seed, f"{arm}, seed {seed} ({number} of {len(seeds) * len(arms)})")
            if grid:
                hosts.on_first(lambda: _keep_best(folder, manifest))
        hosts.on_first(lambda: _write_results(folder))
    return compare(folder)


def _require_own_names(settings: list[dict[str, Any]]) -> None:
    """Functions that one factory has made share a name, and runs know an activation only by that."""
    given = [each["activation"] for each in settings if each.get("activation") is not None]
    before = {each: get_activation(each) for each in given if isinstance(each, str)}
    for function in (each for each in given if not isinstance(each, str)):
        name = activation_name(function)
        require(
            before.setdefault(name, function) is function,
            f"two activations are named {name}. Give each its own name with bertjax.register_activation.",
        )


def _refuse_pretraining_settings(chosen: AblateSettings, init: object) -> None:
    allowed, defaults = _OF_MACHINES | {"seed", "seeds"}, vars(AblateSettings())
    stated = [name for name, each in vars(chosen).items() if name not in allowed and each != defaults[name]]
    stated += ["init"] * (init is not None)
    require(not stated, f"the finetuning study pretrains nothing, so it takes no {', '.join(stated)}.")


@contextmanager
def _within(what: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{what}: {error}") from None


@dataclass
class _Study:
    folder: Path
    arms: dict[str, Arm]
    tasks: dict[str, Mapping[str, Any]]
    common: Json
    """What has been stated for all arms, now or before."""
    start: Bert | None
    stored: Json
    """The study's manifest so far."""
    text: Corpus | None = None
    """None if nothing is pretrained."""

    def _stated(self, arm: str) -> Json:
        """For its pretraining."""
        own = self.arms[self.arms[arm].pretrained or arm].pretrain
        common = _without(self.common, "seed", "seeds", "target_loss")
        with _within(f"the arm {arm}"):
            return common | stated_with_activation(own, PretrainSettings)

    def _stored(self, arm: str) -> Json:
        """The recipe and the settings that its pretraining has had, if any."""
        return self.stored["arms"].get(arm, {}).get("pretraining", {})

    def _todays_recipe(self, arm: str) -> Recipe:
        stated = self._stated(arm)
        with _within(f"the arm {arm}"):
            return recipe_for(PretrainSettings.given(stated), self.start, self.text)

    def recipe(self, arm: str) -> Recipe:
        return (
            resuming.recipe_of(self._stored(arm), Recipe) if self._stored(arm) else self._todays_recipe(arm)
        )

    def _pretraining(self, arm: str) -> Json:
        """Its recipe for seed 0, and the settings beside that which decide its results."""
        if stored := self._stored(arm):
            return stored
        recipe, stated, chosen = self.recipe(arm), self._stated(arm), AblateSettings.given(self.common)
        # All arms score the same rows, whatever their own length and batch.
        rows = chosen.steps * recipe_for(chosen, self.start).batch_size // 64
        defaults = {
            "recipe": PretrainSettings.recipe,
            "size": None,
            "eval_every": max(recipe.optimizer.steps // _SCORES_IN_A_RUN, 1),
            "eval_rows": min(max(rows, 256), 8192),
        }
        settings = {name: stated.get(name, default) for name, default in defaults.items()}
        return asdict(recipe) | {"activation_values": self._activation_values(arm), "settings": settings}

    def _activation_values(self, arm: str) -> list[float]:
        return sample_values(activation_for(self.recipe(arm), self.start, self._stated(arm)))

    def _task_settings(self, task: str) -> Json:
        stored = _without(self.stored["tasks"].get(task, {}), "train", "dev")
        return {"task": task, "dev": None} | stored | dict(self.tasks[task])

    def described(self) -> Json:
        """All that decides the results. Making it checks each setting and file, before hours are spent."""
        require_folder_names([trials.PRETRAINING, *self.tasks], "a task")
        source = self.text or self.start
        arms: Json = {}
        tasks: Json = {}
        assert source
        for name, arm in self.arms.items():
            model = source.config if isinstance(source, Bert) else self.recipe(name).model
            with _within(f"the arm {name}"):
                stated = FinetuneSettings.given(arm.finetune)
            tuning = {f"finetune.{each}": getattr(stated, each) for each in arm.finetune}
            # A run may change these as it likes, but an arm that states one is about it.
            tuning |= {
                each: arm.pretrain[each] for each in ("precision", "attention") if each in arm.pretrain
            }
            arms[name] = {
                "pretrained": arm.pretrained,
                "stated": tuning,
                "own": sorted(arm.pretrain.keys() - _OF_MACHINES),
                "pretraining": self._pretraining(name) if self.text else {},
            }
            for task in self.tasks:
                with _within(f"the task {task}"):
                    tasks[task] = tasks.get(task) or self._task(task, source.tokenizer, model)
        objectives = {self.recipe(name).rows.objective for name in self.arms if self.text}
        if not self.tasks and (len(objectives) > 1 or any(each.finetune for each in self.arms.values())):
            log.warning("some of these arms can be compared only by fine-tuning them. Give a --task.")
        data = {"corpus": self.text and self.text.fingerprint}
        return data | {"start": self.start and weights_fingerprint(self.start), "arms": arms, "tasks": tasks}

    def _task(self, name: str, tokenizer: Tokenizer, model: ModelConfig) -> Json:
        require(
            "train" in self.tasks[name] and "seed" not in self.tasks[name],
            "it needs `train`, and takes its seeds from the study.",
        )
        given = self._task_settings(name)
        chosen = FinetuneSettings.given(_without(given, "task", "train", "dev"))
        job = task_from_settings(given["task"], tokenizer, model, chosen)
        job, train, dev, _ = hosts.together(lambda: read_examples(job, given["train"], given["dev"], chosen))
        settings = _without(asdict(chosen), *_OF_MACHINES, "save_every") | {"metric": job.ranked_by}
        return settings | {"task": job.config.name, "train": fingerprint(train), "dev": fingerprint(dev)}

    def changes(self, manifest: Json) -> list[str]:
        """Arms, tasks and seeds may be added to a study. What it had must stay as it was."""
        found = resuming.changes(self.stored, {name: manifest[name] for name in ("corpus", "start")})
        for kind, compare_one in ("arms", self._arm_changes), ("tasks", self._task_changes):
            for name, before in self.stored[kind].items():
                now = manifest[kind].get(name)
                found += [
                    f"{each} for {name}" for each in (compare_one(name, before, now) if now else ["a place"])
                ]
        if not found and self.text and manifest["arms"].keys() - self.stored["arms"].keys():
            # A new arm takes today's defaults, so those must give the baseline too.
            baseline = next(iter(self.stored["arms"]))
            found = resuming.changes(self._stored(baseline), asdict(self._todays_recipe(baseline)))
        return found

    def _arm_changes(self, name: str, before: Json, now: Json) -> list[str]:
        parts = "pretrained", "stated"
        found = resuming.changes({n: before[n] for n in parts}, {n: now[n] for n in parts}, both_ways=True)
        found += [f"its own {each}" for each in before["own"] if each not in now["own"]]
        if stored := before["pretraining"]:
            stated = self._stated(name)
            scoring = {each: stated[each] for each in ("eval_every", "eval_rows") if each in stated}
            found += resuming.conflicts(stored, PretrainSettings, stated)
            values = {"activation_values": self._activation_values(name)}
            found += resuming.changes(stored, values | {"settings": scoring})
        return found

    def _task_changes(self, name: str, before: Json, now: Json) -> list[str]:
        decisive = _without(before, "encoding", "header", *["metric"] * (before["metric"] is None))
        return resuming.changes(before, {each: now[each] for each in decisive})

    def run(self, arm: str, seed: int, title: str) -> None:
        model: Any = self.start
        if self.text:
            model = trials.run_folder(self.folder, self.arms[arm].pretrained or arm, seed, trials.PRETRAINING)
            recipe, described = self.recipe(arm), self._pretraining(arm)
            recipe = replace(recipe, rows=replace(recipe.rows, seed=seed))
            defaults = {"save_every": recipe.optimizer.steps} | self._stated(arm) | {"seed": seed}
            settings = resuming.settings_of(described, PretrainSettings, defaults)
            stated = resuming.stated_in(asdict(settings), PretrainSettings)
            if not _finish(
                model, title, partial(run_pretraining, self.text, model, self.start, stated, recipe)
            ):
                return
        machines = {name: value for name, value in self.common.items() if name in _OF_MACHINES}
        for task in self.tasks:
            folder = trials.run_folder(self.folder, arm, seed, task)
            tuning: Json = machines | self._task_settings(task) | self.arms[arm].finetune | {"seed": seed}
            _finish(folder, f"{title}: {task}", partial(finetune, model, out=folder, **tuning))


def _without(settings: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: each for name, each in settings.items() if name not in names}


def _finish(folder: Path, title: str, work: Callable[[], Any]) -> bool:
    """Whether the run gave a model. That it diverged is a result too, and the study goes on."""
    if result := hosts.on_first(lambda: read_result(folder)):
        return "diverged" not in result
    log.info("\n== %s", title)
    try:
        work()
    except Diverged as error:
        log.warning("%s diverged at step %d.", title, error.step)
        hosts.on_first(partial(save_result, folder, {"diverged": error.step}))
        return False
    return True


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
