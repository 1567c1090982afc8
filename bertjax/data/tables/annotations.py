"""What annotation tools write around a label: Label Studio, doccano and Prodigy."""

from collections.abc import Mapping
from typing import Any

from bertjax.errors import UsageError

NO_GOLD = object()
"""In place of a label: the annotators gave none."""


class NoGoldLabel(Exception):
    """The record is sound, but is no example."""


def plain_record(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """The same, with its texts and its `label` as columns."""
    data, annotations = record.get("data"), record.get("annotations")
    if isinstance(data, Mapping) and (isinstance(annotations, list) or record.keys() <= {"id", "data"}):
        return {**data, "label": _agreed(annotations or [])}
    if isinstance(data, str) and record.keys() <= {"id", "data", "label"}:  # An older doccano's.
        return {"text" if name == "data" else name: cell for name, cell in record.items()} | {"data": data}
    if record.get("answer") == "accept" and isinstance(record.get("accept"), list):  # Prodigy's choices.
        return {**record, "label": record["accept"]}
    return record


def _agreed(annotations: list[Any]) -> Any:
    """Of a Label Studio task: its classes or its spans, or the error that using them would give."""
    try:
        done = [annotation for annotation in annotations if not annotation.get("was_cancelled")]
        labels = [
            _label(annotation["result"]) for annotation in [e for e in done if e.get("ground_truth")] or done
        ]
    except (KeyError, TypeError, AttributeError):
        return UsageError("its annotations are not as Label Studio writes them.")
    if any(label != labels[0] for label in labels):
        return UsageError("its annotations disagree. Mark one as the ground truth.")
    return labels[0] if labels else NO_GOLD


def _label(results: list[Any]) -> Any:
    values = [result["value"] for result in results if "value" in result]
    spans = sorted((value for value in values if "labels" in value), key=lambda span: span["start"])
    classes = sorted(name for value in values for name in value.get("choices", ()))
    numbers = [value[name] for value in values for name in ("rating", "number") if name in value]
    if values and not (spans or classes or numbers):
        return UsageError("its annotations are neither spans, choices nor numbers.")
    if spans and (classes or numbers):
        return UsageError(
            "it has both spans and classes. Export it as JSON-MIN, and name the --label-column."
        )
    return spans or classes or numbers


def is_rejected(record: Mapping[str, Any]) -> bool:
    """By a Prodigy annotator."""
    verdict = record.get("answer")
    return isinstance(verdict, str) and verdict in ("reject", "ignore")


def was_annotated(record: Mapping[str, Any]) -> bool:
    """Both tools leave out the spans of a text in which the annotator found none. `record` has keys."""
    return record.get("answer") == "accept" or "annotator" in record or "annotationid" in record
