import numpy as np
import pytest

import bertjax as bj
from bertjax.config.defaults import SIZES, finetune_model, finetune_optimizer, make_recipe
from bertjax.config.settings import FinetuneSettings, PretrainSettings
from bertjax.objectives.catalog import needs_of


def recipe(**settings):
    return make_recipe(PretrainSettings.given(settings), needs_of("mlm+nsp"), None)


@pytest.mark.parametrize("size", ["base", "large"])
def test_a_million_steps_give_the_papers_settings(size):
    paper = recipe(size=size, steps=1_000_000, recipe="paper")
    assert paper.batch_size == 256
    assert paper.optimizer == bj.OptimizerConfig(1_000_000, 1e-4, 10_000, 0.01, 0, 1, (0.9, 0.999), 1e-6)
    assert (paper.model.dropout, paper.model.attention_dropout, paper.model.norm_epsilon) == (0.1, 0.1, 1e-12)


def test_sizes_are_the_released_ones():
    shapes = [
        (config.layers, config.width, config.heads, config.ffn_width)
        for config in map(bj.model_config, SIZES)
    ]
    released = [(2, 128, 2), (4, 256, 4), (4, 512, 8), (8, 512, 8), (12, 768, 12), (24, 1024, 16)]
    assert shapes == [(*shape, 4 * shape[1]) for shape in released]


def test_narrower_models_get_higher_rates():
    rates = [recipe(size=size, steps=2000).optimizer.lr for size in SIZES]
    assert rates == sorted(rates, reverse=True) and rates[0] == 1e-3


def test_stated_settings_win_and_numpy_numbers_are_taken():
    made = recipe(lr=np.float64(0.5), steps=np.int64(7), warmup_steps=0, dropout=0, width=200, seq_len=1024)
    assert (made.optimizer.lr, made.optimizer.steps, made.optimizer.warmup_steps) == (0.5, 7, 0)
    assert (made.model.attention_dropout, made.model.heads, made.model.max_positions) == (0, 2, 1024)


@pytest.mark.parametrize(("size", "rate"), [("tiny", 3e-4), ("base", 3e-5), ("large", 2e-5)])
def test_fine_tuning_has_the_papers_rate_for_the_size_and_a_tenth_of_warm_up(size, rate):
    optimizer = finetune_optimizer(FinetuneSettings(), bj.model_config(size), steps=300)
    assert (optimizer.lr, optimizer.warmup_steps) == (rate, 30)


def test_the_fast_recipe_has_dropout_only_for_text_that_is_seen_many_times():
    def model(epochs, **settings):
        made = PretrainSettings(recipe="fast", steps=1000, **settings)
        return make_recipe(made, needs_of("mlm"), None, tokens=1000 * 32 * 128 / epochs).model

    rates = [model(epochs).dropout for epochs in (0.1, 2, 16, 64, 10_000)]
    assert rates[:2] == [0, 0] and rates == sorted(rates) and 0 < rates[2] < rates[-1] < 0.6
    assert (model(64, dropout=0.02).dropout, model(64, dropout=0.02).attention_dropout) == (0.02, 0)


@pytest.mark.parametrize(
    ("size", "stated", "rate"), [("tiny", None, 0), ("tiny", 0.2, 0.2), ("mini", None, 0.1)]
)
def test_only_the_narrowest_models_are_fine_tuned_without_dropout(size, stated, rate):
    assert (
        finetune_model(FinetuneSettings(dropout=stated), bj.model_config(size), pooled=True).dropout == rate
    )
