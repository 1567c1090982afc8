from functools import partial

import numpy as np
import pytest
import torch
import transformers

import bertjax as bj
from bertjax.config import HeadStart
from bertjax.data.statistics import word_vectors
from bertjax.model.head_start import with_head_start
from bertjax.model.heads import abstract_network, random_weights
from bertjax.weights import with_weights
from tests.helpers import toy_tokenizer


@pytest.mark.parametrize(
    ("size", "causal", "offsets"),
    [
        ("tiny", False, [-1, 1]),
        ("mini", True, [-1, -2, -3, -4]),
        ("base", False, [-1, 1, -2, 2, -3, 3, -4, 4, -5, 5, -6, 6]),
    ],
)
def test_in_transformers_each_head_looks_at_its_neighbour_among_512(size, causal, offsets, tmp_path):
    tokenizer, rng = toy_tokenizer(), np.random.default_rng(0)
    config = bj.model_config(size, layers=1, vocab_size=len(tokenizer), causal=causal, pooler=False)
    network, text = abstract_network(config, ["mlm"]), rng.integers(5, len(tokenizer), 512)
    counts, vectors = np.arange(1, len(tokenizer) + 1), partial(word_vectors, text, len(tokenizer), rng=rng)
    weights = with_head_start(random_weights(network, 0), config, HeadStart(), counts, vectors)
    bj.Bert(with_weights(network, weights), tokenizer).export_hf(tmp_path / "hf")

    model = transformers.BertModel.from_pretrained(tmp_path / "hf", attn_implementation="eager")
    attention = model(torch.tensor(text[None]), output_attentions=True).attentions[0][0].detach().numpy()
    queries = np.arange(6, 506)
    for head, offset in zip(attention, offsets, strict=True):
        assert (head[queries].argmax(1) == queries + offset).all()
        assert head[queries, queries + offset].mean() > 0.5
    np.testing.assert_allclose(np.exp(weights["heads.mlm.bias"]), counts / counts.sum(), 1e-5)
