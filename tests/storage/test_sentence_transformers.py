"""Vectors against sentence-transformers' own, from its folders and from bertjax's exports of them."""

import json
import random

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import bertjax as bj
from bertjax.cli import main
from tests.helpers import lively_bert, toy_sentence

RNG = random.Random(0)
TEXTS = ["", " Bada [SEP] kile ", *(toy_sentence(RNG, 1, 40) for _ in range(10))]
PROMPTS = {"prompts": {"query": "moni kida ", "passage": "suru, "}, "default_prompt_name": "query"}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    lively_bert().export_hf(folder)
    return str(folder)


def saved(encoder, folder, pooling, *later, include_prompt=True, **options):
    first = modules.Transformer(encoder, max_seq_length=24)
    pooled = modules.Pooling(16, pooling, include_prompt=include_prompt)
    model = SentenceTransformer(modules=[first, pooled, *later], device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return model


@pytest.mark.parametrize(
    ("pooling", "later", "options"),
    [
        ("cls", [modules.Dense(16, 8), modules.Normalize()], PROMPTS),
        (
            ("mean", "max"),
            [modules.Dense(32, 9, False, torch.nn.GELU()), modules.Dense(9, 7, True, None)],
            {},
        ),
        (("cls", "mean", "mean_sqrt_len_tokens", "weightedmean"), [], PROMPTS | {"include_prompt": False}),
        ("lasttoken", [modules.Normalize()], {"truncate_dim": 5}),
    ],
)
def test_vectors_are_those_of_sentence_transformers_also_after_an_export(
    encoder, tmp_path, pooling, later, options
):
    expected = saved(encoder, tmp_path / "new", pooling, *later, **options).encode(TEXTS)
    bj.load(tmp_path / "new").export_hf(tmp_path / "old")
    assert json.loads((tmp_path / "old/sentence_bert_config.json").read_text())["max_seq_length"] == 24
    exported = SentenceTransformer(str(tmp_path / "old"), device="cpu")
    for found in (
        bj.load(tmp_path / "new").embed(TEXTS),
        bj.load(tmp_path / "old").embed(TEXTS),
        exported.encode(TEXTS),
    ):
        np.testing.assert_allclose(found, expected, atol=2e-5)


def test_a_hub_embedder_gives_its_own_vectors_for_long_texts(hub):
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["Cats purr. " * 70 + "Ships sail. " * 90, "Hi"]
    hub(name)
    expected = SentenceTransformer(name, device="cpu").encode(texts)
    np.testing.assert_allclose(bj.load(name).embed(texts), expected, atol=1e-5)


def test_each_flag_overrides_one_setting_and_plain_ignores_them_all(encoder, tmp_path):
    theirs = saved(encoder, tmp_path / "model", "cls", modules.Normalize(), **PROMPTS)
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))

    def embedded(*flags):
        out = tmp_path / f"{len(list(tmp_path.iterdir()))}.npy"
        main(["embed", str(tmp_path / "model"), str(tmp_path / "texts.txt"), "--out", str(out), *flags])
        return np.load(out)

    plain = bj.load(encoder)
    for flags, expected in [
        (["--prompt", "passage"], theirs.encode(TEXTS, prompt_name="passage")),
        (["--prompt", "bale "], theirs.encode(TEXTS, prompt="bale ")),
        (["--prompt", "", "--pooling", "mean", "--no-normalize"], plain.embed(TEXTS, max_len=24)),
        (["--plain", "--max-len", "64"], plain.embed(TEXTS)),
    ]:
        np.testing.assert_allclose(embedded(*flags), expected, atol=2e-5)


def test_a_module_that_bertjax_lacks_is_refused_and_the_encoder_stays_usable(encoder, tmp_path):
    saved(encoder, tmp_path / "model", "mean", modules.LayerNorm(16))
    bert = bj.load(tmp_path / "model")
    for use in lambda: bert.embed(TEXTS), lambda: bert.export_hf(tmp_path / "out"):
        with pytest.raises(bj.UsageError, match="Pooling, LayerNorm"):
            use()
    assert bert.embed(TEXTS, plain=True).shape == (len(TEXTS), 16) and not (tmp_path / "out").exists()
