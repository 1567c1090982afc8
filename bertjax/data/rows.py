"""The batch builder. A row is a function of (corpus, settings, seed, row number) and nothing else."""

import numpy as np
from numpy.typing import ArrayLike

from bertjax.batch import Batch
from bertjax.config import RowConfig
from bertjax.data.corpus import Split
from bertjax.data.hashing import hash_of, shuffled, uniform
from bertjax.data.masking import Masker
from bertjax.data.packing import pack
from bertjax.data.pairs import DRAWS, Planner
from bertjax.tokenizer import Tokenizer


class Rows:
    """An endless series of pretraining rows. Each `per_epoch` of them pass over the split once."""

    def __init__(self, split: Split, tokenizer: Tokenizer, config: RowConfig) -> None:
        self.config = config
        self._tokens = split.tokens
        self._tokenizer = tokenizer
        self.planner = Planner(split, config.seq_len, pairs=config.objective == "mlm+nsp")
        self._masker = Masker(tokenizer, config, self.planner.max_sequences, self.planner.specials)
        self.per_epoch = -(-self.planner.extent // (config.seq_len - self.planner.specials))
        self._order_key, self._phase_key, self._pair_key, self._mask_key = hash_of(config.seed, np.arange(4))

    def batch(self, numbers: ArrayLike) -> Batch:
        """The rows with these numbers, such as `range(step * size, (step + 1) * size)`."""
        numbers = np.asarray(numbers, np.int64)
        planner, config = self.planner, self.config
        counters = np.arange(planner.max_sequences * DRAWS).reshape(-1, DRAWS)
        draws = uniform(hash_of(self._pair_key, numbers)[:, None, None], counters)
        plans = list(map(planner.row, self._starting_points(numbers).tolist(), draws.tolist()))
        inputs, pairs = pack(plans, self._tokens, self._tokenizer, config.seq_len, planner.max_sequences)
        if config.objective == "ltr":
            return Batch(inputs, {"mlm": self._masker.next_tokens(inputs)})
        inputs, words = self._masker.mask(inputs, hash_of(self._mask_key, numbers))
        return Batch(inputs, {"mlm": words, "nsp": pairs} if planner.pairs else {"mlm": words})

    def _starting_points(self, numbers: np.ndarray) -> np.ndarray:
        """Evenly spaced, in shuffled order. Each epoch shifts them, so no cut falls in one place for ever."""
        epochs, places = np.divmod(numbers, self.per_epoch)
        windows = shuffled(places, self.per_epoch, hash_of(self._order_key, epochs))
        points = (windows + uniform(self._phase_key, epochs)) * (self.planner.extent / self.per_epoch)
        return points.astype(np.int64) % self.planner.extent
