"""A fine-tuned teacher's predictions as a student's targets.

They pass as text and numbers, so the two models may have different tokenizers.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from bertjax.data.finetuning.examples import Example
from bertjax.data.finetuning.labels import Numbering
from bertjax.data.finetuning.units import Unit
from bertjax.errors import require
from bertjax.messages import first_few, log
from bertjax.tasks.base import LabelledTask, Prediction, sigmoid
from bertjax.tasks.span import Answer
from bertjax.tasks.tagging import Entity

_MOST_CLASSES_TAUGHT = 8
"""For one example. The rest hold almost none of a teacher's probability."""


class Teaching(ABC):
    """For one kind of task. What the teacher `said` of the `labelled` examples shows what it means."""

    def __init__(
        self, task: LabelledTask, names: Sequence[str], labelled: list[Example], said: list[Prediction]
    ) -> None:
        """`task` is the student's, and `names` are the teacher's labels."""
        self.task, self.names = task, names
        self.align(labelled, said)

    def align(self, labelled: list[Example], said: list[Prediction]) -> None:  # noqa: B027
        """Finds how the teacher's terms become the student's, or refuses a teacher of something else."""

    @abstractmethod
    def label(self, prediction: Prediction) -> Any:
        """The teacher's answer, as an example's label."""

    def softened(self, unit: Unit, prediction: Prediction) -> Unit:
        """With the teacher's probabilities in place of that answer, where the task can take them."""
        return unit

    def _places(self) -> list[int | None]:
        """Of each of the student's labels among the teacher's, by name."""
        return list(map(Numbering(self.names).get, self.task.config.labels))

    def _require_labels(self, condition: bool) -> None:
        require(
            condition,
            f"the teacher's labels ({first_few(self.names)}) are not those of the training data "
            f"({first_few(self.task.config.labels)}).",
        )


class _Scored(Teaching):
    order: Any
    """The teacher's output for each of the student's."""

    def scores(self, prediction: Prediction) -> np.ndarray:
        return np.array(list(prediction["scores"].values()), np.float32)[self.order]


class _Classes(_Scored):
    def align(self, labelled: list[Example], said: list[Prediction]) -> None:
        from scipy.optimize import linear_sum_assignment

        labels = self.task.config.labels
        self._require_labels(len(self.names) == len(labels))
        together = np.zeros((len(labels), len(labels)))
        for example, prediction in zip(labelled, said, strict=True):
            together[
                self.task.numbering.of(example.label, example), self.names.index(prediction["label"])
            ] += 1
        self.order = self._places()
        if set(self.order) != set(range(len(labels))):  # As with 0 and 1 for NEGATIVE and POSITIVE.
            self.order = linear_sum_assignment(together, maximize=True)[1]
            pairs = [
                f"{self.names[place]} as {label}" for place, label in zip(self.order, labels, strict=True)
            ]
            log.info("The teacher's labels are matched by its answers: %s.", first_few(pairs))
        agreement = together[:, self.order].trace() / len(labelled)
        log.info(f"The teacher agrees with {agreement:.0%} of the training labels.")

    def label(self, prediction: Prediction) -> str:
        return self.task.config.labels[self.scores(prediction).argmax()]

    def softened(self, unit: Unit, prediction: Prediction) -> Unit:
        # One target for each class, weighted by its probability, adds up to the soft cross-entropy.
        scores = self.scores(prediction)
        classes: Any = np.argsort(-scores)[:_MOST_CLASSES_TAUGHT]
        weights = scores[classes] / scores[classes].sum()
        return unit._replace(positions=[unit.positions[0]] * len(classes), labels=classes, weights=weights)


class _LabelSets(_Scored):
    def align(self, labelled: list[Example], said: list[Prediction]) -> None:
        self.order = self._places()
        self._require_labels(None not in self.order)

    def label(self, prediction: Prediction) -> tuple[str, ...]:
        return ()

    def softened(self, unit: Unit, prediction: Prediction) -> Unit:
        return unit._replace(labels=(self.scores(prediction),))


class _Values(Teaching):
    """A teacher may give stars where the labels are shares, so its values are fitted to the labels."""

    def align(self, labelled: list[Example], said: list[Prediction]) -> None:
        require("value" in said[0], "the teacher gives several values, and the training data has one.")
        values, truth = [prediction["value"] for prediction in said], [example.label for example in labelled]
        self._line: np.ndarray = np.polyfit(values, truth, 1) if np.ptp(values) else np.zeros(2)
        require(self._line[0] > 0, "the teacher's values do not rise with the training data's labels.")

    def label(self, prediction: Prediction) -> float:
        return float(np.polyval(self._line, prediction["value"]))


class _Relevance(Teaching):
    def label(self, prediction: Prediction) -> float:
        share = float(sigmoid(np.float64(prediction["value"])))
        return self.task.config.shift + self.task.config.scale * share


class _Choices(Teaching):
    def label(self, prediction: Prediction) -> int:
        return prediction["label"]

    def softened(self, unit: Unit, prediction: Prediction) -> Unit:
        return unit._replace(weights=prediction["scores"])


class _Answers(Teaching):
    def label(self, prediction: Prediction) -> tuple[Answer, ...]:
        return (Answer(prediction["answer"], prediction["start"]),) if prediction["answer"] else ()


class _Entities(Teaching):
    """The teacher must know each of the student's types, or it would teach that they never occur."""

    def align(self, labelled: list[Example], said: list[Prediction]) -> None:
        known = Numbering([tag.split("-", 1)[-1] for tag in self.names])
        types = [tag.split("-", 1)[-1] for tag in self.task.config.labels]
        self._require_labels(None not in map(known.get, types))
        self._wanted = Numbering(types)

    def label(self, prediction: Prediction) -> tuple[Entity, ...]:
        found = [Entity(entity["start"], entity["end"], entity["label"]) for entity in prediction["entities"]]
        return tuple(entity for entity in found if self._wanted.get(entity.type) is not None)


TEACHING: dict[str, type[Teaching]] = {
    "classify": _Classes,
    "multilabel": _LabelSets,
    "regress": _Values,
    "rerank": _Relevance,
    "choice": _Choices,
    "squad": _Answers,
    "ner": _Entities,
}
