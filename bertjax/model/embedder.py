"""How a model's token vectors become a text's vector."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bertjax.errors import UsageError


class Projection(NamedTuple):
    """A dense layer after the pooling."""

    weight: np.ndarray
    """[outputs, inputs]"""
    bias: np.ndarray
    activation: str | None


@dataclass(frozen=True, eq=False)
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

    def require_sound(self) -> None:
        if self.fault:
            raise UsageError(f"{self.fault} For the encoder's own vectors, use embed --plain.")

    def prompt(self, given: str | None) -> str:
        """The text of the prompt with that name, or else `given` itself."""
        name = self.default_prompt if given is None else given
        return self.prompts.get(name or "", name or "")
