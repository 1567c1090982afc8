"""A second model, whose outputs a run learns from."""

from dataclasses import dataclass, replace
from typing import Any

from bertjax import inference
from bertjax.bert import Bert, load
from bertjax.config.recipes import Recipe
from bertjax.config.schema import ModelConfig
from bertjax.config.settings import FinetuneSettings, InferenceSettings
from bertjax.data.finetuning.bad_rows import BadRows
from bertjax.data.finetuning.dev_split import without_dev
from bertjax.data.finetuning.examples import Example, chunks, fingerprint
from bertjax.data.finetuning.units import Unit
from bertjax.errors import require
from bertjax.messages import counted, log
from bertjax.objectives.catalog import objectives_in
from bertjax.system.files import PathLike
from bertjax.tasks.base import CHUNK_CHARACTERS, LabelledTask
from bertjax.tasks.catalog import TASKS, task_for
from bertjax.tasks.search.imitation import Imitation
from bertjax.tasks.teaching import TEACHING
from bertjax.tokenization.tokenizer import Tokenizer
from bertjax.workflows.labelled_data import Examples, compared_length
from bertjax.workflows.starts import weights_fingerprint


def require_pretraining_teacher(teacher: Bert, recipe: Recipe, tokenizer: Tokenizer) -> None:
    """It reads the student's own rows."""
    longest, theirs = max(phase.rows.seq_len for phase in recipe.phases), teacher.config
    require("mlm" in teacher.network.heads, "the teacher has no masked-word head. Give a pretrained model.")
    require("mlm" in objectives_in(recipe.rows.objective), "a teacher needs the objective mlm or ltr.")
    require(
        teacher.tokenizer == tokenizer,
        "in pretraining, the teacher must have the corpus's vocabulary. Prepare the corpus with its "
        "--tokenizer, or first move the teacher with --init and --new-vocabulary.",
    )
    require(theirs.causal == recipe.model.causal, "only one of the teacher and the run goes left to right.")
    require(
        longest <= theirs.max_positions,
        f"seq_len {longest} is more than the teacher's {theirs.max_positions} positions.",
    )
    require(
        theirs.type_vocab_size > 1 or not tokenizer.frame.marks_second,
        "the teacher has one segment type, and the corpus's tokenizer marks two.",
    )
    require(
        not recipe.candidates, "a teacher's outputs are for the whole vocabulary. Leave out --candidates."
    )


@dataclass(frozen=True)
class TaskTeacher:
    """A fine-tuned model, and the texts that it answers beside the training data's."""

    model: Bert
    unlabelled: list[Example]

    def units(
        self, task: LabelledTask, student: ModelConfig, labelled: list[Example], settings: FinetuneSettings
    ) -> list[Unit]:
        """All those texts, with what the teacher says of them as their targets."""
        teacher, examples = self.model, labelled + self.unlabelled
        assert teacher.task
        log.info("The teacher reads %s.", counted(len(examples), "example"))
        asked = task_for(teacher.task, teacher.tokenizer, abstains=task.config.abstains)
        precision = InferenceSettings(precision=settings.precision)
        predictor = teacher.predictor(replace(asked, all_scores=True), precision)
        # The labelled ones first, so that a teacher of something else is refused before the long part.
        said = list(predictor.predict(labelled))
        teaching = TEACHING[task.config.kind](task, teacher.task.labels, labelled, said)
        said += predictor.predict(self.unlabelled)

        answered = [
            example._replace(label=teaching.label(prediction))
            for example, prediction in zip(examples, said, strict=True)
        ]
        encoded = (
            encoding
            for chunk in chunks(answered, CHUNK_CHARACTERS)
            for encoding in inference.encode(task, student, chunk, training=True)
        )
        return [
            teaching.softened(unit, prediction)
            for encoding, prediction in zip(encoded, said, strict=True)
            for unit in encoding.units
        ]


def task_teacher(
    model: PathLike | Bert | None, unlabelled: Any, examples: Examples, settings: FinetuneSettings
) -> TaskTeacher | None:
    if model is None:
        return None
    task, teacher = examples.task.config, load(model)
    require(task.name in TASKS, f"--teacher works only with the built-in tasks, and {task.name} is your own.")
    does = f"is for {teacher.task.kind}" if teacher.task else "has not been fine-tuned"
    suits = {"embed": not teacher.gives_one_value, "rerank": teacher.gives_one_value}
    require(
        suits.get(task.kind, teacher.task and teacher.task.kind == task.kind),
        f"the teacher {does}. Give one that has been fine-tuned for {task.kind}.",
    )
    return TaskTeacher(
        teacher, [] if unlabelled is None else _read_unlabelled(unlabelled, examples, settings)
    )


def marks_of(teacher: TaskTeacher | None) -> dict[str, str | None]:
    """By which a resumed run knows that it is taught as before."""
    if teacher is None:
        return {"teacher": None}
    return {"teacher": weights_fingerprint(teacher.model), "unlabelled": fingerprint(teacher.unlabelled)}


def _read_unlabelled(data: Any, examples: Examples, settings: FinetuneSettings) -> list[Example]:
    """Without the dev examples, whose answers the student would otherwise be told."""
    task = examples.task
    read = [example for example in task.read(data, settings) if all(map(str.strip, example.texts))]
    if isinstance(task, Imitation) and read:
        read = task.with_final_labels(read, bad := BadRows())
        bad.settle()
    require(read, "--unlabelled holds no text.")
    if settings.keep_overlap:
        return read
    kept = without_dev(read, examples.dev, task.tokenizer, compared_length(task))
    if len(kept) < len(read):
        log.info(f"Left out {len(read) - len(kept):,} unlabelled texts, which have a dev example's tokens.")
    return kept
