"""A study under way: what each of its runs is set to, and whether that is what it was started with."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from typing import Any

from etils.epath import Path

from bertjax.bert import Bert
from bertjax.config.recipes import Recipe
from bertjax.config.schema import ModelConfig
from bertjax.config.settings import AblateSettings, FinetuneSettings, PretrainSettings, RunSettings
from bertjax.data.corpus.prepared import Corpus
from bertjax.data.finetuning.examples import fingerprint
from bertjax.errors import UsageError, require
from bertjax.lab import trials
from bertjax.lab.arms import Arm, require_folder_names
from bertjax.messages import log
from bertjax.model.activations import sample_values
from bertjax.storage import resuming
from bertjax.storage.resuming import Json
from bertjax.system import hosts
from bertjax.tokenization.tokenizer import Tokenizer
from bertjax.training.loop import Diverged
from bertjax.training.reporting.metrics import read_result, save_result
from bertjax.training.shared_work import SharedWork
from bertjax.workflows.finetuning import run_finetuning
from bertjax.workflows.labelled_data import read_examples, task_from_settings
from bertjax.workflows.pretraining import activation_for, recipe_for, run_pretraining, with_named_activation
from bertjax.workflows.starts import weights_fingerprint

_SCORES_IN_A_RUN = 5
OF_MACHINES = {field.name for field in fields(RunSettings)}


@dataclass
class Study:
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
    shared: SharedWork = field(default_factory=SharedWork)

    def _stated(self, arm: str) -> Json:
        """For its pretraining."""
        own = self.arms[self.arms[arm].pretrained or arm].pretrain
        common = without_names(self.common, "seed", "seeds", "target_loss")
        with _within(f"the arm {arm}"):
            return common | with_named_activation(own)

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
        recipe, stated, settings = self.recipe(arm), self._stated(arm), AblateSettings.given(self.common)
        # All arms score the same rows, whatever their own length and batch.
        rows = settings.steps * recipe_for(settings, self.start).batch_size // 64
        defaults = {
            "recipe": PretrainSettings.recipe,
            "size": None,
            "eval_every": max(recipe.optimizer.steps // _SCORES_IN_A_RUN, 1),
            "eval_rows": min(max(rows, 256), 8192),
        }
        scoring = {name: stated.get(name, default) for name, default in defaults.items()}
        return asdict(recipe) | {"activation_values": self._activation_values(arm), "settings": scoring}

    def _activation_values(self, arm: str) -> list[float]:
        return sample_values(activation_for(self.recipe(arm), self.start, self._stated(arm)))

    def _task_settings(self, task: str) -> Json:
        stored = without_names(self.stored["tasks"].get(task, {}), "train", "dev")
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
            tuning = {f"finetune.{setting}": getattr(stated, setting) for setting in arm.finetune}
            # A run may change these as it likes, but an arm that states one is about it.
            tuning |= {
                setting: arm.pretrain[setting]
                for setting in ("precision", "attention")
                if setting in arm.pretrain
            }
            arms[name] = {
                "pretrained": arm.pretrained,
                "stated": tuning,
                "own": sorted(arm.pretrain.keys() - OF_MACHINES),
                "pretraining": self._pretraining(name) if self.text else {},
            }
            for task in self.tasks:
                with _within(f"the task {task}"):
                    tasks[task] = tasks.get(task) or self._task(task, source.tokenizer, model)
        objectives = {self.recipe(name).rows.objective for name in self.arms if self.text}
        if not self.tasks and (len(objectives) > 1 or any(arm.finetune for arm in self.arms.values())):
            log.warning("some of these arms can be compared only by fine-tuning them. Give a --task.")
        data = {"corpus": self.text and self.text.fingerprint}
        return data | {"start": self.start and weights_fingerprint(self.start), "arms": arms, "tasks": tasks}

    def _task(self, name: str, tokenizer: Tokenizer, model: ModelConfig) -> Json:
        require(
            "train" in self.tasks[name] and "seed" not in self.tasks[name],
            "it needs `train`, and takes its seeds from the study.",
        )
        given = self._task_settings(name)
        settings = FinetuneSettings.given(without_names(given, "task", "train", "dev"))
        task_kind = task_from_settings(given["task"], tokenizer, model, settings)
        task_kind, train, dev, _ = hosts.together(
            lambda: read_examples(task_kind, given["train"], given["dev"], settings)
        )
        values = without_names(asdict(settings), *OF_MACHINES, "save_every") | {"metric": task_kind.ranked_by}
        return values | {"task": task_kind.config.name, "train": fingerprint(train), "dev": fingerprint(dev)}

    def changes(self, manifest: Json) -> list[str]:
        """Arms, tasks and seeds may be added to a study. What it had must stay as it was."""
        found = resuming.changes(self.stored, {name: manifest[name] for name in ("corpus", "start")})
        for kind, compare_one in ("arms", self._arm_changes), ("tasks", self._task_changes):
            for name, before in self.stored[kind].items():
                now = manifest[kind].get(name)
                found += [
                    f"{change} for {name}"
                    for change in (compare_one(name, before, now) if now else ["a place"])
                ]
        if not found and self.text and manifest["arms"].keys() - self.stored["arms"].keys():
            # A new arm takes today's defaults, so those must give the baseline too.
            baseline = next(iter(self.stored["arms"]))
            found = resuming.changes(self._stored(baseline), asdict(self._todays_recipe(baseline)))
        return found

    def _arm_changes(self, name: str, before: Json, now: Json) -> list[str]:
        parts = "pretrained", "stated"
        found = resuming.changes({n: before[n] for n in parts}, {n: now[n] for n in parts}, both_ways=True)
        found += [f"its own {setting}" for setting in before["own"] if setting not in now["own"]]
        if stored := before["pretraining"]:
            stated = self._stated(name)
            scoring = {
                setting: stated[setting] for setting in ("eval_every", "eval_rows") if setting in stated
            }
            found += resuming.conflicts(stored, PretrainSettings, stated)
            values = {"activation_values": self._activation_values(name)}
            found += resuming.changes(stored, values | {"settings": scoring})
        return found

    def _task_changes(self, name: str, before: Json, now: Json) -> list[str]:
        decisive = without_names(
            before, "encoding", "header", *(["metric"] if before["metric"] is None else [])
        )
        return resuming.changes(before, {setting: now[setting] for setting in decisive})

    def run(self, arm: str, seed: int, title: str) -> None:
        model: Any = self.start
        if self.text:
            model = trials.run_folder(self.folder, self.arms[arm].pretrained or arm, seed, trials.PRETRAINING)
            recipe, described = self.recipe(arm), self._pretraining(arm)
            recipe = replace(recipe, rows=replace(recipe.rows, seed=seed))
            defaults = {"save_every": recipe.optimizer.steps} | self._stated(arm) | {"seed": seed}
            settings = resuming.settings_of(described, PretrainSettings, defaults)
            stated = resuming.stated_in(asdict(settings))
            if not _finish(
                model,
                title,
                partial(run_pretraining, self.text, model, self.start, stated, self.shared, recipe),
            ):
                return
        machines = {name: value for name, value in self.common.items() if name in OF_MACHINES}
        for task in self.tasks:
            folder = trials.run_folder(self.folder, arm, seed, task)
            tuning: Json = machines | self._task_settings(task) | self.arms[arm].finetune | {"seed": seed}
            data = tuning.pop("task"), tuning.pop("train"), tuning.pop("dev")
            _finish(
                folder, f"{title}: {task}", partial(run_finetuning, model, *data, folder, tuning, self.shared)
            )


def without_names(settings: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names}


@contextmanager
def _within(what: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{what}: {error}") from None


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
