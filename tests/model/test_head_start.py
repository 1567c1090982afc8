from functools import partial

import numpy as np
import pytest
import torch
import transformers

import bertjax as bj
from bertjax.config.schema import HeadStart
from bertjax.data.corpus.statistics import word_vectors
from bertjax.model.head_start import with_head_start
from bertjax.model.network import abstract_network, random_weights
from bertjax.weights import with_weights
from tests.helpers import toy_tokenizer

MASK = toy_tokenizer().special_id("mask")


def in_transformers(folder, size, layers=1, **changes):
    tokenizer, rng = toy_tokenizer(), np.random.default_rng(0)
    config = bj.model_config(size, layers=layers, vocab_size=len(tokenizer), **changes)
    network, counts = abstract_network(config, ["mlm"]), np.arange(1, len(tokenizer) + 1)
    vectors = partial(word_vectors, rng.integers(5, len(tokenizer), 512), len(tokenizer), rng=rng)
    weights = with_head_start(random_weights(network, 0), config, HeadStart(), counts, vectors, MASK)
    np.testing.assert_allclose(np.exp(weights["heads.mlm.bias"]), counts / counts.sum(), 1e-5)
    bj.Bert(with_weights(network, weights), tokenizer).export_hf(folder / "hf")
    return transformers.AutoModel.from_pretrained(folder / "hf", attn_implementation="eager")


def first_attention(text, folder, size, types=0, **changes):
    """[heads, queries, keys]."""
    model = in_transformers(folder, size, **changes)
    inputs = {"input_ids": torch.tensor(text[None]), "token_type_ids": torch.tensor(0 * text[None] + types)}
    return model(**inputs, output_attentions=True).attentions[0][0].detach().numpy()


@pytest.mark.parametrize(
    ("size", "causal", "offsets"),
    [
        ("tiny", False, [-1, 1]),
        ("mini", True, [-1, -2, -3, -4]),
        ("base", False, [-1, 1, -2, 2, -3, 3, -4, 4, -5, 5, -6, 6]),
    ],
)
def test_in_transformers_each_head_looks_at_its_neighbour_among_512(size, causal, offsets, tmp_path):
    text, queries = np.random.default_rng(1).integers(5, 90, 512), np.arange(6, 506)
    for head, offset in zip(
        first_attention(text, tmp_path, size, causal=causal, pooler=False), offsets, strict=True
    ):
        assert (head[queries].argmax(1) == queries + offset).all()
        assert head[queries, queries + offset].mean() > 0.5


def test_with_rotary_positions_each_head_looks_at_its_neighbour_too(tmp_path):
    text, queries = np.random.default_rng(1).integers(5, 90, 512), np.arange(2, 510)
    attention = first_attention(text, tmp_path, "mini", family="modernbert", pooler=False)
    for head, offset in zip(attention, [-1, 1, -2, 2], strict=True):
        assert np.mean(head[queries].argmax(1) == queries + offset) > 0.95
        assert head[queries, queries + offset].mean() > 0.5


def test_in_a_model_for_pairs_with_four_heads_the_first_two_keep_to_the_neighbours(tmp_path):
    attention, queries = first_attention(np.arange(5, 85), tmp_path, "mini"), np.arange(1, 79)
    assert (attention[:2, queries].argmax(2) == [queries - 1, queries + 1]).all()


def test_a_token_looks_at_its_twin_in_the_other_text_and_a_mask_at_its_neighbours(tmp_path):
    text, words, masks = np.tile(np.arange(5, 55), 2), np.arange(2, 50, 5), np.arange(5, 50, 5)
    text[::5] = MASK
    attention = first_attention(text, tmp_path, "tiny", types=np.repeat([0, 1], 50))
    assert np.median(attention[:, words, words + 50]) > 0.3
    assert attention[0, masks, masks - 1].min() > 0.5 and attention[1, masks, masks + 1].min() > 0.5


def test_the_top_of_a_deep_model_already_depends_on_each_tokens_neighbours(tmp_path):
    texts = torch.tensor([[*range(5, 45)], [*range(5, 25), 60, *range(26, 45)]])
    first, second = in_transformers(tmp_path, "mini", layers=12)(texts).last_hidden_state.detach()
    change = (first - second).norm(dim=1) / first.norm(dim=1)
    assert change[[19, 21]].min() > 0.2 and change[:10].max() < 0.05
