"""Each family against transformers, in both directions."""

import json

import numpy as np
import pytest
import torch
import transformers

import bertjax as bj
from bertjax.model.network import abstract_network
from bertjax.model.sizing import encoder_parameters, pretraining_parameters
from bertjax.weights import weights_of, with_weights
from tests.helpers import their_toy

PAIRS = ["bada bale (bani), x.", "kida"], ["moni mopo", "suru bada bale bani bapo baru kida kile kini"]
LONGER_THAN_A_WINDOW = (
    "The delegates met in January and argued until the summer, mostly about borders, ships and coal. Smaller"
    " countries sent their own envoys, who waited in hotels for a hearing that seldom came. When the text "
    "was finally printed, it ran to more than four hundred articles, and few of those who signed had read "
    "them all. An economist who had resigned from the talks went home and wrote a short, angry book, which "
    "sold well in several languages. Historians still disagree about whether the terms were too harsh or "
    "merely never enforced. The hall itself, with its seventeen arches of mirrors, is open to visitors on "
    "most days."
)
REAL_PAIRS = (
    ["The treaty was signed in 1919.", "Cats purr."],
    [LONGER_THAN_A_WINDOW, "Paris est en France. 東京"],
)
CLASSES = "MaskedLM", "SequenceClassification", "MultipleChoice", "QuestionAnswering", "TokenClassification"


def everything(network, inputs):
    """Not compiled as a whole, so that toys of one shape share what is."""
    wanted = {
        head: inputs.positions[:, :1] if head == "sequence" else inputs.positions for head in network.heads
    }
    return network.encoder.hidden_states(inputs), network(inputs, wanted) if wanted else {}


def their_outputs(folder, kind, texts):
    model, report = getattr(transformers, f"AutoModel{kind and 'For'}{kind}").from_pretrained(
        folder, output_loading_info=True
    )
    assert not report["missing_keys"]
    encoded = dict(
        transformers.AutoTokenizer.from_pretrained(folder)(*texts, padding=True, return_tensors="pt")
    )
    given = {name: array[:, None] for name, array in encoded.items()} if kind == "MultipleChoice" else encoded
    with torch.no_grad():
        found = model.eval()(**given, output_hidden_states=True)
    logits = torch.stack([found.start_logits, found.end_logits], -1) if "start_logits" in found else found[0]
    return encoded, found.hidden_states, logits.numpy()


def assert_matches(bert, folders, kind, texts, tolerance):
    inputs = bert.inputs(zip(*texts, strict=True))
    states, logits = everything(bert.network, inputs)
    real = inputs.sequence_ids > 0
    for folder in folders:
        encoded, their_states, their_logits = their_outputs(folder, kind, texts)
        assert inputs.token_ids.tolist() == encoded["input_ids"].tolist()
        for layer, (ours, theirs) in enumerate(zip(states, their_states, strict=True)):
            # Between ModernBERT's layers some vectors reach 30,000, where float32 has steps of 0.002.
            unit = np.maximum(np.abs(theirs.numpy()[real]).max(-1, keepdims=True) / 10, 1)
            np.testing.assert_allclose(
                ours[real] / unit, theirs.numpy()[real] / unit, 0, tolerance, err_msg=f"layer {layer}"
            )
        for head, ours in logits.items():
            chosen = (ours[:, 0], their_logits) if head == "sequence" else (ours[real], their_logits[real])
            np.testing.assert_allclose(*chosen, 0, tolerance, err_msg=head)
    assert bool(logits) == bool(kind)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *(
            (family, kind)
            for family in ("roberta", "distilbert", "electra", "modernbert")
            for kind in CLASSES
        ),
        ("xlm-roberta", "SequenceClassification"),
        ("camembert", ""),
    ],
)
def test_a_small_random_model_and_its_export_match_transformers_layer_by_layer(tmp_path, family, kind):
    original, export = their_toy(family, kind, tmp_path / "original"), tmp_path / "export"
    bert = bj.load(original)
    bert.export_hf(export)
    assert_matches(bert, [original, export], kind, PAIRS, 1e-4)
    before, after = (json.loads((folder / "config.json").read_text()) for folder in (original, export))
    assert all(
        before[key] == after[key] for key in ("architectures", "model_type", "max_position_embeddings")
    )
    assert bj.load(export).config == bert.config

    encoder = sum(
        weight.size for name, weight in weights_of(bert.network).items() if name.startswith("encoder.")
    )
    assert encoder_parameters(bert.config) == encoder
    assert kind != "MaskedLM" or pretraining_parameters(bert.config) == bert.parameters


def test_electras_discriminator_loads_as_an_encoder(tmp_path, messages):
    bert = bj.load(their_toy("electra", "PreTraining", tmp_path))
    assert "discriminator_predictions.dense" in messages()
    assert_matches(bert, [tmp_path], "", PAIRS, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("distilbert/distilroberta-base", "MaskedLM"),
        ("answerdotai/ModernBERT-base", "MaskedLM"),
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "SequenceClassification"),
    ],
)
def test_a_released_model_and_its_export_match_transformers_layer_by_layer(hub, tmp_path, name, kind):
    bert = bj.load(hub(name))
    bert.export_hf(tmp_path)
    assert_matches(bert, [hub(name), tmp_path], kind, REAL_PAIRS, 1e-3)


@pytest.mark.parametrize("family", ["roberta", "xlm-roberta"])
def test_fill_mask_takes_the_models_own_mask_token_as_the_pipeline_does(tmp_path, family):
    folder = their_toy(family, "MaskedLM", tmp_path)
    theirs, bert = (
        transformers.pipeline("fill-mask", str(folder), device="cpu")("bada <mask> kile."),
        bj.load(folder),
    )
    ours = bert.fill_mask("bada [MASK] kile.")
    assert ours == bert.fill_mask("bada <mask> kile.")
    for name in "token", "token_str", "sequence":
        assert [guess[name] for guess in ours] == [guess[name] for guess in theirs]
    assert [guess["score"] for guess in ours] == pytest.approx([guess["score"] for guess in theirs], abs=1e-4)


def test_a_hub_revision_is_pinned_by_an_at_sign(tmp_path, monkeypatch):
    folder, asked = their_toy("distilbert", "", tmp_path), set()

    def download(name, revision, allow_patterns):
        asked.add((name, revision))
        return str(folder)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    bj.load("someone/model@refs/pr/1")
    assert asked == {("someone/model", "refs/pr/1")}


def test_modernbert_gives_the_same_on_packed_rows_and_in_a_loop_over_its_layers(tmp_path):
    folder = their_toy("modernbert", "", tmp_path, num_hidden_layers=6, global_attn_every_n_layers=2)
    bert, (encoded, their_states, _) = bj.load(folder), their_outputs(folder, "", PAIRS)
    real = encoded["attention_mask"].numpy() > 0
    numbers, positions = np.nonzero(real)
    row = encoded["input_ids"].numpy()[real], np.zeros_like(numbers), positions, numbers + 1
    looped = with_weights(abstract_network(bert.config, [], scan=True, remat=True), weights_of(bert.network))
    states, _ = everything(looped, bj.Inputs(*(array[None] for array in row)))
    for layer, (ours, theirs) in enumerate(zip(states, their_states, strict=True)):
        np.testing.assert_allclose(ours[0], theirs.numpy()[real], atol=1e-4, err_msg=f"layer {layer}")
