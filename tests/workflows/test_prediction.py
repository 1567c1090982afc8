import itertools
import json
import random

import numpy as np
import pandas
import pytest
import torch
import transformers

import bertjax as bj
from bertjax.cli import main
from bertjax.config.schema import TaskConfig
from bertjax.tasks import base
from tests.helpers import SMALL_RUN, lively_bert, toy_sentence

TEXTS = [
    "Angela Merkel met José Müller in São Paulo. 😀",
    "",
    "The  Eiffel Tower   is in Paris, not at Siemens AG.",
]


def test_a_hub_tagger_finds_the_entities_that_it_finds_in_transformers(hub):
    folder = hub("dslim/bert-base-NER")
    theirs = transformers.pipeline("ner", folder, aggregation_strategy="first", device="cpu")(TEXTS)
    ours = [prediction["entities"] for prediction in bj.load(folder).predict(TEXTS)]
    assert [[(e["start"], e["end"], e["label"], e["score"]) for e in entities] for entities in ours] == [
        [(e["start"], e["end"], e["entity_group"], pytest.approx(e["score"], abs=1e-4)) for e in their]
        for their in theirs
    ]
    assert [entity["text"] for entity in ours[0]] == ["Angela Merkel", "José Müller", "São Paulo"]


def test_a_hub_reranker_gives_the_scores_that_it_gives_in_transformers(hub):
    folder, pairs = (
        hub("cross-encoder/ms-marco-MiniLM-L6-v2"),
        [("Where is the tower?", text) for text in TEXTS[::2]],
    )
    encoded = transformers.AutoTokenizer.from_pretrained(folder)(pairs, padding=True, return_tensors="pt")
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(folder)(
        **encoded
    ).logits.detach()
    np.testing.assert_allclose(
        [prediction["value"] for prediction in bj.predict(folder, pairs)], theirs[:, 0], atol=1e-4
    )


def hidden_states(folder, texts):
    """For each text alone: [layers + 1, tokens, width]."""
    model, tokenizer = (
        loader.from_pretrained(folder) for loader in (transformers.AutoModel, transformers.AutoTokenizer)
    )
    encoded = [tokenizer(text, truncation=True, return_tensors="pt") for text in texts]
    return [
        torch.cat(model(**inputs, output_hidden_states=True).hidden_states).detach().numpy()
        for inputs in encoded
    ]


def test_a_hub_embedders_plain_vectors_are_those_of_transformers(hub):
    folder = hub("sentence-transformers/all-MiniLM-L6-v2")
    expected = [state[-1].mean(0) for state in hidden_states(folder, TEXTS)]
    np.testing.assert_allclose(bj.load(folder).embed(TEXTS, plain=True), expected, atol=1e-5)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    lively_bert(layers=2).export_hf(folder)
    return folder


def test_each_pooling_of_chosen_layers_comes_in_input_order_across_chunks(
    model, tmp_path, monkeypatch, capsys
):
    rng = random.Random(0)
    texts = [toy_sentence(rng, 0, 80 if n % 5 == 0 else 9) for n in range(60)]
    (tmp_path / "texts.txt").write_text("\n".join(texts) + "\n")
    expected = [np.concatenate(state[[2, 0]], -1) for state in hidden_states(model, texts)]
    monkeypatch.setattr(base, "CHUNK_CHARACTERS", 2500)

    def embedded(name, *options):
        files = [str(tmp_path / "texts.txt"), "--out", str(tmp_path / name)]
        main(["embed", str(model), *files, "--layers", "-1", "0", "--batch-size", "1", *options, "--json"])
        assert json.loads(capsys.readouterr().out)["texts"] == 60
        return np.load(tmp_path / name)

    np.testing.assert_allclose(embedded("mean.npy"), [states.mean(0) for states in expected], atol=1e-5)
    firsts = [states[0] / np.linalg.norm(states[0]) for states in expected]
    np.testing.assert_allclose(embedded("cls.npy", "--pooling", "cls", "--normalize"), firsts, atol=1e-5)
    vectors = embedded("all.npy", "--pooling", "tokens")
    for line, states in zip((tmp_path / "all.tokens.jsonl").read_text().splitlines(), expected, strict=True):
        first, tokens = json.loads(line).values()
        np.testing.assert_allclose(vectors[first : first + len(tokens)], states, atol=1e-5)


def test_a_model_that_is_changed_in_place_predicts_with_its_new_weights():
    bert = lively_bert(TaskConfig("regress", 32))
    (before,) = bert.predict(["bada"])
    bert.network.heads["sequence"].dense.bias[...] += 1
    assert bert.predict(["bada"])[0]["value"] == pytest.approx(before["value"] + 1, abs=1e-5)


def test_an_endless_input_is_predicted_as_it_comes(monkeypatch):
    monkeypatch.setattr(base, "CHUNK_CHARACTERS", 2000)
    taken = itertools.count()
    predictions = bj.predict(lively_bert(TaskConfig("regress", 32)), ("bada" for _ in taken))
    assert len(list(itertools.islice(predictions, 2000))) == 2000 and next(taken) < 2500


def test_embedding_overwrites_nothing_and_leaves_nothing_half_written(model, tmp_path):
    (tmp_path / "old.npy").write_text("mine")
    with pytest.raises(bj.UsageError, match="already exists"):
        bj.embed(model, ["bada"], out=tmp_path / "old.npy")
    with pytest.raises(bj.UsageError, match="row 2: expected a text"):
        bj.embed(model, [{"text": "bada"}, {"text": {}}], out=tmp_path / "new.npy", pooling="tokens")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    assert bj.embed(model, [], out=tmp_path / "none.npy")["texts"] == 0
    assert np.load(tmp_path / "none.npy").shape == bj.load(model).embed([]).shape == (0, 16)


@pytest.mark.parametrize(
    ("task", "data", "message"),
    [
        (None, ["bada"], "has not been fine-tuned"),
        (TaskConfig("regress", 32), "Friendly staff.", "give even one text in a list"),
        (TaskConfig("regress", 32, pair=True), ["bada"], "no pair of texts"),
        (TaskConfig("regress", 32, pair=False), [("bada", "kida")], "the model reads one text"),
        (TaskConfig("regress", 32), [("bada", "kida"), "moni"], "row 2: the text is missing"),
        (TaskConfig("regress", 32), ["moni", ("bada", "kida")], "row 1: the text is missing"),
        (TaskConfig("regress", 32), ["moni", np.float32("nan")], "row 2: the text is missing"),
        (TaskConfig("regress", 32), ["moni", None], "row 2: the text is missing"),
        (TaskConfig("regress", 32), pandas.DataFrame({"text": ["a", np.nan]}), "row 2: the text is missing"),
        (
            TaskConfig("regress", 32, text_columns=("summary",)),
            [{"Summary text": "a", "comment": "b"}],
            "no column summary, which the model was trained on. Its columns are 'Summary text', 'comment'",
        ),
        (
            TaskConfig("regress", 32, seen_columns=("comment", "text")),
            [{"id": 1, "comment": "b"}],
            "no column text, which the model was trained on",
        ),
    ],
)
def test_input_that_does_not_suit_the_model_is_refused(task, data, message):
    with pytest.raises(bj.UsageError, match=message):
        lively_bert(task).predict(data)


def test_untrained_positions_are_used_only_if_asked_for(run, tmp_path, messages):
    length = SMALL_RUN["seq_len"]
    bj.load(run).export_hf(tmp_path / "export")
    assert json.loads((tmp_path / "export/tokenizer_config.json").read_text())["model_max_length"] == length
    for bert in bj.load(run), bj.load(tmp_path / "export"):
        assert len(bert.embed(["a " * 300], pooling="tokens")[0]) == length
    assert len(bert.embed(["a " * 300], pooling="tokens", max_len=length + 1)[0]) == length + 1
    assert messages().count(f"learnt only {length} positions") == 1


def test_each_row_of_a_table_gets_a_prediction_as_pandas_counts_them(tmp_path):
    bert = lively_bert(TaskConfig("classify", 20, labels=("a", "b"), pair=False))
    (tmp_path / "a.csv").write_text("id,text\n,\n1,x y\n,\n\n3,z\n\n")
    texts = pandas.read_csv(tmp_path / "a.csv")["text"].fillna("")
    assert len(texts) == 4 and bert.predict(tmp_path / "a.csv") == bert.predict(texts)


@pytest.mark.parametrize("setting", [{"abstain": True}, {"all_scores": True}, {"label_column": "y"}])
def test_a_setting_that_would_do_nothing_is_refused(setting):
    with pytest.raises(bj.UsageError, match="would do nothing"):
        lively_bert(TaskConfig("regress", 32)).predict(["bada"], **setting)


@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "table"])
def test_each_json_layout_of_pandas_is_read(tmp_path, orient):
    bert = lively_bert(TaskConfig("classify", 20, labels=("a", "b"), pair=False))
    pandas.DataFrame({"id": [1, 2], "text": ["x y", "z"]}).to_json(tmp_path / "a.json", orient=orient)
    assert bert.predict(tmp_path / "a.json") == bert.predict(["x y", "z"])
