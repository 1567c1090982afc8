"""How a model's token vectors become a text's vector."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Self

import numpy as np

from bertjax.errors import UsageError
from bertjax.weights import Weights

_PASSAGE_PROMPTS = "document", "passage", "corpus"


class Projection(NamedTuple):
    """A dense layer after the pooling."""

    weight: np.ndarray
    """[outputs, inputs]"""
    bias: np.ndarray
    activation: str | None


@dataclass(frozen=True)
class Embedder:
    """The defaults are for a model that says nothing of it."""

    poolings: tuple[str, ...] = ("mean",)
    projections: tuple[Projection, ...] = ()
    normalize: bool = False
    max_len: int | None = None
    lowercase: bool = False
    """Whether texts are lower-cased before the tokenizer sees them."""
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    pools_prompt: bool = True
    truncate: int | None = None
    """How many of a vector's first dimensions are kept."""
    similarity: str = "cosine"
    fault: str | None = None
    """Why bertjax cannot give its vectors. The encoder alone may still be used."""

    def _identity(self) -> tuple[Any, ...]:
        return repr(self.settings()), *map(id, self.projections)

    def __eq__(self, other: object) -> bool:
        """So that what is compiled for one serves a copy."""
        return isinstance(other, Embedder) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def require_sound(self) -> None:
        if self.fault:
            raise UsageError(f"{self.fault} For the encoder's own vectors, use embed --plain.")

    def prompt(self, given: str | None) -> str:
        """The text of the prompt with that name, or else `given` itself."""
        name = self.default_prompt if given is None else given
        return self.prompts.get(name or "", name or "")

    @property
    def query_prompt(self) -> str:
        return self._first_prompt("query")

    @property
    def passage_prompt(self) -> str:
        return self._first_prompt(*_PASSAGE_PROMPTS)

    def _first_prompt(self, *names: str) -> str:
        return next(filter(None, map(self.prompts.get, names)), self.prompt(None))

    def with_prompts(self, query: str | None, passage: str | None) -> Self:
        """With those that are given in place of its own."""
        prompts = {} if query is None else {"query": query}
        if passage is not None:
            prompts |= {name: passage for name in _PASSAGE_PROMPTS if name in (*self.prompts, "document")}
        return replace(self, prompts=self.prompts | prompts) if prompts else self

    @property
    def projection_widths(self) -> tuple[int, ...]:
        inputs = [weight.shape[1] for weight, *_ in self.projections[:1]]
        return (*inputs, *(len(weight) for weight, *_ in self.projections))

    def weights(self) -> Weights:
        """Of its dense layers, as those of a network's head `embed`."""
        return {
            f"heads.embed.{kind}.{number}": array
            for number, (weight, bias, _) in enumerate(self.projections)
            for kind, array in (("matrices", weight), ("biases", bias))
        }

    def settings(self) -> dict[str, Any]:
        """All but those weights, for a run to store."""
        own = {field.name: getattr(self, field.name) for field in fields(self)}
        return own | {"projections": [activation for *_, activation in self.projections]}

    @classmethod
    def of(cls, settings: dict[str, Any], weights: Weights) -> Self:
        def projection(number: int, activation: str | None) -> Projection:
            weight, bias = (weights[f"heads.embed.{kind}.{number}"] for kind in ("matrices", "biases"))
            return Projection(np.asarray(weight), np.asarray(bias), activation)

        projections = tuple(projection(*layer) for layer in enumerate(settings["projections"]))
        return replace(cls(**settings), projections=projections, poolings=tuple(settings["poolings"]))


PLAIN = Embedder()
