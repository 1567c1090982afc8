"""ablate: every arm of a study, over the same seeds."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from functools import partial
from typing import Any

from etils.epath import Path

from bertjax import hosts, reuse, runs, runtime
from bertjax.bert import Bert, load
from bertjax.config import ModelConfig
from bertjax.data.corpus import Corpus
from bertjax.data.examples import fingerprint
from bertjax.errors import UsageError, require
from bertjax.files import PathLike, as_path, read_manifest, replace_text, write_json
from bertjax.lab import trials
from bertjax.lab.report import report
from bertjax.lab.results import Results, compare
from bertjax.lab.studies import FINETUNING, Arm, Table, arms_of, require_folder_names
from bertjax.messages import log
from bertjax.model.activations import activation_name, get_activation, sample_values
from bertjax.presets import Recipe
from bertjax.settings import AblateSettings, FinetuneSettings, PretrainSettings, RunSettings
from bertjax.tokenizer import Tokenizer
from bertjax.training import checkpoint
from bertjax.training.loop import Diverged
from bertjax.training.metrics import read_result, save_result
from bertjax.workflows.corpora import open_corpus
from bertjax.workflows.finetuning import finetune, read_examples, task_from_settings
from bertjax.workflows.pretraining import pretrain, recipe_for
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
    chosen, folder = AblateSettings.given(_named(settings)), as_path(out)
    grid = isinstance(study, str) and study == FINETUNING
    runtime.set_up()
    hosts.connect(chosen)
    with runs.claimed(folder, trials.MANIFEST), reuse.between_runs():
        given = corpus if grid else init
        start = None if given is None else hosts.together(lambda: load(given))
        arms = arms_of(study, recipe_for(chosen, start).model)
        _require_own_names([settings, *(each.pretrain for each in arms.values())])
        job = _Study(folder, arms, dict(tasks or {}), chosen, start)
        if grid:
            require(len(job.tasks) == 1, "the finetuning study needs one --task.")
            _refuse_pretraining_settings(chosen, init)
        else:
            for name in arms:  # So that a mistake shows before any text is prepared.
                job.recipe(name)
            job.text = open_corpus(corpus, folder, init, start.tokenizer if start else None, shared=True)
        seeds = range(chosen.seed, chosen.seed + (chosen.seeds or (1 if grid else 3)))
        name = "Study" if isinstance(study, Mapping) else as_path(study).stem
        manifest = {"name": name, "seeds": list(seeds), "target_loss": chosen.target_loss} | job.described()
        manifest = hosts.on_first(lambda: _open(folder, manifest))
        for number, (seed, arm) in enumerate(((seed, arm) for seed in seeds for arm in arms), 1):
            job.run(arm, seed, f"{arm}, seed {seed} ({number} of {len(seeds) * len(arms)})")
            if grid:
                hosts.on_first(lambda: _keep_best(folder, manifest))
        hosts.on_first(lambda: _write_results(folder))
    return compare(folder)


def _named(settings: dict[str, Any]) -> dict[str, Any]:
    given = settings.get("activation")
    return settings if given is None else settings | {"activation": activation_name(given)}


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
    chosen: AblateSettings
    start: Bert | None
    text: Corpus | None = None
    """None if nothing is pretrained."""

    def _pretraining(self, arm: str) -> dict[str, Any]:
        common = {each.name: getattr(self.chosen, each.name) for each in fields(PretrainSettings)}
        settings = common | _named(self.arms[self.arms[arm].pretrained or arm].pretrain)
        steps = PretrainSettings.given(settings).steps
        # All arms score the same rows, whatever their own length and batch.
        rows = self.chosen.steps * recipe_for(self.chosen, self.start).batch_size // 64
        defaults = {
            "eval_every": max(steps // _SCORES_IN_A_RUN, 1),
            "eval_rows": min(max(rows, 256), 8192),
            "save_every": steps,
        }
        return settings | {name: each for name, each in defaults.items() if settings[name] is None}

    def recipe(self, arm: str) -> Recipe:
        with _within(f"the arm {arm}"):
            return recipe_for(PretrainSettings.given(self._pretraining(arm)), self.start, self.text)

    def _finetuning(self, arm: str, task: str) -> dict[str, Any]:
        machines = {name: getattr(self.chosen, name) for name in _OF_MACHINES}
        return machines | {"task": task, "dev": None} | dict(self.tasks[task]) | self.arms[arm].finetune

    def described(self) -> dict[str, Any]:
        """All that decides the results. Making it checks each setting and file, before hours are spent."""
        require_folder_names([trials.PRETRAINING, *self.tasks], "a task")
        source = self.text or self.start
        arms: dict[str, Any] = {}
        tasks: dict[str, Any] = {}
        assert source
        for name, arm in self.arms.items():
            pretraining, model = {}, source.config if isinstance(source, Bert) else self.recipe(name).model
            if self.text:
                pretraining = runs.flat(asdict(self.recipe(name))) | {"seed": None}
                pretraining["activation_values"] = sample_values(model.activation)
                pretraining |= {each: self._pretraining(name)[each] for each in ("eval_every", "eval_rows")}
            with _within(f"the arm {name}"):
                stated = FinetuneSettings.given(arm.finetune)
            tuning = {f"finetune.{each}": getattr(stated, each) for each in arm.finetune}
            # A run may change these as it likes, but an arm that states one is about it.
            tuning |= {
                each: arm.pretrain[each] for each in ("precision", "attention") if each in arm.pretrain
            }
            arms[name] = {"pretrained": arm.pretrained, "stated": tuning, "pretraining": pretraining}
            for task in self.tasks:
                with _within(f"the task {task}"):
                    tasks[task] = tasks.get(task) or self._task(task, source.tokenizer, model)
        objectives = {each["pretraining"].get("objective") for each in arms.values()}
        if not self.tasks and (len(objectives) > 1 or any(each.finetune for each in self.arms.values())):
            log.warning("some of these arms can be compared only by fine-tuning them. Give a --task.")
        data = {"corpus": self.text and self.text.fingerprint}
        return data | {"start": self.start and weights_fingerprint(self.start), "arms": arms, "tasks": tasks}

    def _task(self, name: str, tokenizer: Tokenizer, model: ModelConfig) -> dict[str, Any]:
        given = self.tasks[name]
        require(
            "train" in given and "seed" not in given, "it needs `train`, and takes its seeds from the study."
        )
        chosen = FinetuneSettings.given(_without(given, "task", "train", "dev"))
        job = task_from_settings(given.get("task", name), tokenizer, model, chosen)
        job, train, dev = hosts.together(lambda: read_examples(job, given["train"], given.get("dev"), chosen))
        job.check(train + dev)
        settings = _without(asdict(chosen), *_OF_MACHINES, "save_every", "encoding", "header")
        return settings | {"task": job.config.name, "train": fingerprint(train), "dev": fingerprint(dev)}

    def run(self, arm: str, seed: int, title: str) -> None:
        model: Any = self.start
        if self.text:
            model = trials.run_folder(self.folder, self.arms[arm].pretrained or arm, seed, trials.PRETRAINING)
            settings = self._pretraining(arm)
            settings["seed"] = seed
            if not _finish(model, title, partial(pretrain, self.text, init=self.start, **settings)):
                return
        for task in self.tasks:
            work = partial(finetune, model, **self._finetuning(arm, task), seed=seed)
            _finish(trials.run_folder(self.folder, arm, seed, task), f"{title}: {task}", work)


def _without(settings: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: each for name, each in settings.items() if name not in names}


def _finish(folder: Path, title: str, work: Callable[..., Any]) -> bool:
    """Whether the run gave a model. That it diverged is a result too, and the study goes on."""
    if result := hosts.on_first(lambda: read_result(folder)):
        return "diverged" not in result
    log.info("\n== %s", title)
    try:
        work(out=folder)
    except Diverged as error:
        log.warning("%s diverged at step %d.", title, error.step)
        hosts.on_first(partial(save_result, folder, {"diverged": error.step}))
        return False
    return True


def _open(folder: Path, manifest: dict[str, Any]) -> dict[str, Any]:
    """Arms, tasks and seeds may be added to a study. What it had must stay as it was."""
    if trials.is_study(folder):
        stored = read_manifest(folder / trials.MANIFEST, trials.FORMAT_VERSION)
        changes = runs.changes(stored, {name: manifest[name] for name in ("corpus", "start")})
        for kind in "arms", "tasks":
            for name, before in stored[kind].items():
                now = manifest[kind].get(name)
                found = runs.changes(before, now, both_ways=True) if now else ["a place"]
                changes += [f"{each} for {name}" for each in found]
        require(not changes, f"{folder} was started with {'; '.join(changes[:4])}. Use another --out.")
        manifest = stored | manifest | {"seeds": sorted({*stored["seeds"], *manifest["seeds"]})}
    manifest = {"format_version": trials.FORMAT_VERSION} | manifest
    write_json(folder / trials.MANIFEST, manifest)
    return manifest


def _keep_best(folder: Path, manifest: dict[str, Any]) -> None:
    """Of the finished runs, only the best keeps its weights."""
    (task,), scores = manifest["tasks"], {}
    for arm in manifest["arms"]:
        for seed in manifest["seeds"]:
            run = trials.run_folder(folder, arm, seed, task)
            if "scored_on" in (read_result(run) or {}) and checkpoint.latest_step(run):
                scores[run] = next(iter(trials.read_run(run)[1].scores.values()))
    best = max(scores, key=scores.__getitem__, default=None)
    for run in scores.keys() - {best}:
        checkpoint.discard(run)
    if best:
        write_json(folder / trials.MANIFEST, manifest | {"best": os.fspath(best.relative_to(folder))})


def _write_results(folder: Path) -> None:
    replace_text(folder / "results.csv", report(folder, out=folder / "report.html").csv())
    log.info("\nWrote report.html and results.csv in %s.", folder)
