import json
import shlex
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
import transformers
from flax import nnx, serialization, traverse_util
from safetensors.numpy import load_file, save_file

import bertjax as bj
from bertjax.weights import weights_of
from tests.helpers import SMALL_RUN, TINY_HUB_MODEL, assert_trees_close, lively_network

FIRST = ["The treaty was signed in 1919.", "Cats purr."]
SECOND = ["It ended the war between them, for twenty years.", "Paris is in France."]


@nnx.jit
def everything(network, inputs):
    columns = {"mlm": inputs.positions, "nsp": inputs.positions[:, :1]}
    wanted = {head: columns[head] for head in network.heads}
    return network.encoder.hidden_states(inputs), network(inputs, wanted) if wanted else {}


def assert_same_outputs(bert, folder, tolerance, kind=transformers.BertForPreTraining, texts=(FIRST, SECOND)):
    theirs, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    encoded = transformers.AutoTokenizer.from_pretrained(folder)(*texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = theirs.eval()(**encoded, output_hidden_states=True)
    ids, types, mask = (encoded[name].numpy() for name in ("input_ids", "token_type_ids", "attention_mask"))
    states, logits = everything(bert.network, bj.Inputs.padded(ids, types, mask))
    pairs = {f"layer {n}": pair for n, pair in enumerate(zip(states, expected.hidden_states, strict=True))}
    if "mlm" in logits:
        pairs["mlm"] = logits["mlm"], expected[0]
    for name, (ours, reference) in pairs.items():
        np.testing.assert_allclose(ours[mask > 0], reference.numpy()[mask > 0], 0, tolerance, err_msg=name)
    if "nsp" in logits:
        np.testing.assert_allclose(logits["nsp"][:, 0], expected.seq_relationship_logits, 0, tolerance)


@pytest.mark.parametrize(
    ("name", "tolerance"), [(TINY_HUB_MODEL, 1e-4), ("google-bert/bert-base-uncased", 1e-3)]
)
def test_a_hub_model_matches_transformers_layer_by_layer(hub, name, tolerance):
    folder = hub(name)
    assert_same_outputs(bj.load(name), folder, tolerance)


def test_fill_mask_matches_the_transformers_pipeline(hub):
    theirs, ours = (
        transformers.pipeline("fill-mask", hub(TINY_HUB_MODEL), device="cpu"),
        bj.load(TINY_HUB_MODEL),
    )
    one, two = "The [MASK] was signed in 1919.", "[MASK] is the capital of [MASK]."
    for actual, expected in [
        (ours.fill_mask(one), theirs(one)),
        *zip(ours.fill_mask(two), theirs(two), strict=True),
    ]:
        assert [guess["token_str"] for guess in actual] == [guess["token_str"] for guess in expected]
        np.testing.assert_allclose([e["score"] for e in actual], [e["score"] for e in expected], atol=1e-4)
    assert ours.fill_mask(one)[0]["sequence"] == theirs(one)[0]["sequence"]


def small_bert(corpus, heads=("mlm", "nsp"), **changes):
    config = bj.model_config(vocab_size=len(corpus.tokenizer), width=24, heads=3, **changes)
    return bj.Bert(lively_network(config, heads), corpus.tokenizer)


TOY = ["bada bale bani.", "kida"], ["moni mopo", "suru bada bale bani bapo"]


@pytest.mark.parametrize(
    ("heads", "changes", "architecture"),
    [
        (("mlm", "nsp"), {"activation": "leaky_relu"}, "BertForPreTraining"),
        (
            ("mlm", "nsp"),
            {"activation": "gelu_tanh", "ffn_width": 10, "norm_epsilon": 0.1},
            "BertForPreTraining",
        ),
        (("mlm",), {"pooler": False, "activation": "silu"}, "BertForMaskedLM"),
        (("mlm",), {"pooler": False, "causal": True}, "BertLMHeadModel"),
        ((), {}, "BertModel"),
    ],
)
def test_an_export_gives_the_same_outputs_in_transformers_and_loads_back(
    corpus, tmp_path, heads, changes, architecture
):
    bert = small_bert(corpus, heads, **changes)
    bert.export_hf(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == [architecture]
    assert_same_outputs(bert, tmp_path, 1e-4, getattr(transformers, architecture), TOY)
    again = bj.load(tmp_path)
    assert (again.config, again.tokenizer) == (bert.config, bert.tokenizer)
    assert_trees_close(weights_of(again.network), weights_of(bert.network), 0)


def test_a_run_exports_with_the_same_token_ids_and_logits(run, tmp_path):
    bert = bj.load(run)
    bert.export_hf(tmp_path)
    assert_same_outputs(bert, tmp_path, 1e-4, texts=TOY)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert theirs(TOY[0][0])["input_ids"] == [2, *bert.tokenizer.encode(TOY[0])[0], 3]
    assert theirs.model_max_length == SMALL_RUN["seq_len"]


def with_activation(corpus, function):
    bert = small_bert(corpus)
    return bj.Bert(lively_network(bert.config, activation=function), bert.tokenizer)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (bj.get_activation("leaky_relu:0.2"), "leaky_relu:0.2"),
        (jax.nn.softplus, "softplus"),
        (jax.nn.relu6, "relu6"),
    ],
)
def test_an_activation_that_transformers_lacks_is_refused(corpus, tmp_path, function, name):
    with pytest.raises(bj.UsageError, match=f"cannot express the activation {name}"):
        with_activation(corpus, function).export_hf(tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("function", "name"), [(lambda x: jax.nn.relu(x) ** 2, "relu2"), (jax.nn.gelu, "gelu_new")]
)
def test_an_own_function_that_transformers_has_exports_under_its_name_there(corpus, tmp_path, function, name):
    bert = with_activation(corpus, function)
    bert.export_hf(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["hidden_act"] == name
    assert_same_outputs(bert, tmp_path, 1e-4, texts=TOY)


def test_googles_tensorflow_checkpoint_is_named_as_one(tmp_path):
    for name in (
        "bert_config.json",
        "vocab.txt",
        "bert_model.ckpt.index",
        "bert_model.ckpt.data-00000-of-00001",
    ):
        (tmp_path / name).touch()
    for model in tmp_path, tmp_path / "bert_model.ckpt", tmp_path / "bert_model.ckpt.index":
        with pytest.raises(bj.UsageError, match="is a TensorFlow checkpoint"):
            bj.load(model)


@pytest.fixture
def exported(corpus, tmp_path):
    bert = small_bert(corpus)
    bert.export_hf(tmp_path / "model")
    return tmp_path / "model", weights_of(bert.network)


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def test_old_names_and_either_name_of_a_tied_weight_load(exported):
    folder, weights = exported
    renames = {
        "LayerNorm.weight": "LayerNorm.gamma",
        "LayerNorm.bias": "LayerNorm.beta",
        "bert.embeddings.word_embeddings": "cls.predictions.decoder",
        "predictions.bias": "predictions.decoder.bias",
    }
    for old, new in renames.items():
        rewrite(
            folder, lambda tensors, old=old, new=new: {k.replace(old, new): v for k, v in tensors.items()}
        )
    assert_trees_close(weights_of(bj.load(folder).network), weights, 0)


def test_sharded_bfloat16_files_from_transformers_load(exported):
    folder, weights = exported
    model = transformers.BertForPreTraining.from_pretrained(folder)
    (folder / "model.safetensors").rename(folder / "aside")
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="20KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert_trees_close(weights_of(bj.load(folder).network), weights, 2**-8)


def test_a_flax_checkpoint_loads(exported):
    folder, weights = exported
    flax = {}
    for name, array in load_file(folder / "model.safetensors").items():
        leaf = "scale" if "LayerNorm" in name else "embedding" if "_embeddings" in name else "kernel"
        flax[name.replace("weight", leaf)] = array.T if leaf == "kernel" else array
    (folder / "flax_model.msgpack").write_bytes(
        serialization.msgpack_serialize(traverse_util.unflatten_dict(flax, "."))
    )
    (folder / "model.safetensors").unlink()
    assert_trees_close(weights_of(bj.load(folder).network), weights, 0)


def test_a_pickle_is_not_opened_and_the_printed_command_converts_it(exported, tmp_path):
    folder, weights = exported
    torch.save(
        transformers.BertForPreTraining.from_pretrained(folder).state_dict(), folder / "pytorch_model.bin"
    )
    (folder / "model.safetensors").unlink()
    with pytest.raises(bj.UsageError, match="pickle") as error:
        bj.load(folder)
    subprocess.run(
        [sys.executable, *shlex.split(str(error.value).splitlines()[-1])[1:]], cwd=tmp_path, check=True
    )
    assert_trees_close(weights_of(bj.load(tmp_path / "converted").network), weights, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 3}, "lacks the weight encoder.layer.2"),
        ({"num_hidden_layers": 1}, "does not describe"),
        ({"intermediate_size": 7}, "does not have the shape"),
        ({"model_type": "deberta"}, "model_type deberta, and bertjax reads only bert, roberta, "),
        ({"position_embedding_type": "relative_key"}, "relative_key"),
        ({"hidden_act": "mish"}, "activation mish"),
        ({"tie_word_embeddings": False}, "tie_word_embeddings"),
        ({"add_cross_attention": True}, "add_cross_attention"),
        ({"auto_map": {"AutoModel": "mine.Model"}}, "auto_map"),
        ({"is_causal": True}, "is_causal"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(exported, change, message):
    file = exported[0] / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(bj.UsageError, match=message):
        bj.load(exported[0])


def test_damaged_or_incomplete_weights_are_refused(exported, tmp_path):
    folder, _ = exported
    untied = shutil.copytree(folder, tmp_path / "untied")
    rewrite(
        untied,
        lambda t: t | {"cls.predictions.decoder.weight": t["bert.embeddings.word_embeddings.weight"] + 1},
    )
    with pytest.raises(bj.UsageError, match="tied"):
        bj.load(untied)
    rewrite(folder, lambda tensors: {k: v for k, v in tensors.items() if k != "cls.predictions.bias"})
    with pytest.raises(bj.UsageError, match=r"lacks the weight cls\.predictions\.bias"):
        bj.load(folder)
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(bj.UsageError, match="damaged"):
        bj.load(folder)


def test_a_vocabulary_that_is_cut_short_is_refused(hub, tmp_path):
    bj.load(hub(TINY_HUB_MODEL)).export_hf(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "vocab.txt").write_bytes((tmp_path / "vocab.txt").read_bytes()[:115_000].rstrip())
    with pytest.raises(bj.UsageError, match="cut short"):
        bj.load(tmp_path)
