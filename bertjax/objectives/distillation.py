"""Learning words from a teacher's probabilities (Hinton et al. 2015), beside the true ones."""

import jax
import optax
from jax import Array
from jaxtyping import Float

from bertjax.batch import Targets
from bertjax.model.heads import Logits
from bertjax.model.network import Network
from bertjax.model.ops.losses import cross_entropy

_TEACHERS_SHARE = 0.5


class Student(Network):
    """A network that is being pretrained, with its teacher. Its own weights keep their names."""

    def __init__(self, network: Network, teacher: Network) -> None:
        self.encoder, self.heads, self.teacher = network.encoder, network.heads, teacher
        self.bilstm = self.bilstm_norm = None


def taught_loss(logits: Logits, teachers: Logits, targets: Targets) -> Float[Array, "rows slots"]:
    """Either table may be padded beyond the tokenizer's vocabulary."""
    size = min(logits.shape[-1], teachers.shape[-1])
    soft = optax.softmax_cross_entropy(logits[..., :size], jax.nn.softmax(teachers[..., :size]))
    return _TEACHERS_SHARE * soft + (1 - _TEACHERS_SHARE) * cross_entropy(logits, targets.labels)
