import json
import random
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import evaluation, losses

import bertjax as bj
from bertjax.config.schema import TaskConfig
from bertjax.config.settings import FinetuneSettings
from bertjax.data.finetuning.batching import Epochs
from bertjax.model.embedder import Embedder, Projection
from bertjax.model.network import abstract_network
from bertjax.tasks.job import Finetuning
from bertjax.training.sharding import Layout
from bertjax.training.step import Program
from bertjax.workflows.embedders import embedder_course
from bertjax.workflows.labelled_data import Examples, task_from_settings
from tests.helpers import (
    WORDS,
    assert_trees_close,
    command,
    finish,
    flags,
    hosts,
    lively_bert,
    their_toy,
    toy_sentence,
    weights,
)

QUICK = {"epochs": 2, "batch_size": 16, "lr": 0.01, "dropout": 0.0}


def pairs(count, seed=0):
    """A passage holds its query's words."""
    rng = random.Random(seed)
    queries = [toy_sentence(rng, 3, 4) for _ in range(count)]
    return [{"query": query, "passage": f"{toy_sentence(rng, 1, 3)} {query}"} for query in queries]


@pytest.fixture(scope="module")
def embedder():
    """With all that sentence-transformers can add to an encoder."""
    rng = np.random.default_rng(0)
    dense = Projection(0.3 * rng.standard_normal((12, 16), np.float32), np.zeros(12, np.float32), "tanh")
    own = Embedder(
        projections=(dense,), normalize=True, max_len=32, prompts={"query": "q ", "document": "d "}
    )
    return replace(lively_bert(), embedder=own)


def theirs_of(model, folder):
    bj.load(model).export_hf(folder)
    return SentenceTransformer(str(folder), device="cpu").eval()


@pytest.fixture(scope="module")
def tuned(embedder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("embed")
    return folder, bj.finetune(
        embedder, task="embed", train=pairs(320), dev=pairs(40, 1), out=folder, **QUICK
    )


def loss_and_gradients(start, records, microbatches=1, **stated):
    settings = FinetuneSettings(dropout=0.0, **stated)
    task = task_from_settings("embed", start.tokenizer, start.config, settings)
    examples = task.read_labelled(records, settings).examples
    task = replace(task, config=task.learn(examples))
    course = embedder_course(start, Examples(task, examples, [], 0), None, settings, None)
    epochs = Epochs(course.units, len(examples), 1, 0, 16, course.matches.members)
    job = Finetuning(course.task, course.units, epochs, epochs.shape.rows, course.matches)
    layout, table = Layout.of_this_host(), "encoder.embeddings.tokens"
    program = Program(abstract_network(course.shape, course.heads), job, layout, microbatches)
    batch = layout.shard(job.rows, lambda rows: job.batch(0, rows))
    scalars, gradients = jax.jit(program.gradients)(
        course.kept | {table: course.kept[table][job.tokens]}, {}, batch, 0, 0
    )
    return scalars["loss"], gradients


@pytest.mark.parametrize("kind", ["negatives", "scores"])
def test_loss_and_gradients_are_sentence_transformers_in_one_pass_or_four(kind, embedder, tmp_path):
    theirs, rng, records = theirs_of(embedder, tmp_path / "hf"), random.Random(0), pairs(12)
    if kind == "scores":
        records, cuts = [record | {"score": rng.random()} for record in records], []
        their_loss, prompts = losses.CosineSimilarityLoss(theirs), {"query": "", "passage": ""}
    else:
        records, cuts = [record | {"negative": toy_sentence(rng, 5, 9)} for record in records], [4]
        their_loss = losses.MatryoshkaLoss(theirs, losses.MultipleNegativesRankingLoss(theirs), [12, 4])
        prompts = {"query": "q ", "passage": "d ", "negative": "d "}
    columns = [
        theirs.preprocess([prompt + record[name] for record in records]) for name, prompt in prompts.items()
    ]
    expected = their_loss(columns, torch.tensor([record.get("score", 0) for record in records]))
    expected.backward()

    loss, gradients = loss_and_gradients(embedder, records, microbatches=4 if cuts else 1, matryoshka=cuts)
    assert loss == pytest.approx(expected.item(), 1e-4)
    encoder = theirs[0].auto_model
    for name, gradient in {
        "heads.embed.matrices.0": theirs[2].linear.weight.grad,
        "encoder.layers.0.attention.query.kernel": encoder.encoder.layer[
            0
        ].attention.self.query.weight.grad.T,
        "encoder.embeddings.positions": encoder.embeddings.position_embeddings.weight.grad,
    }.items():
        np.testing.assert_allclose(gradients[name], gradient, atol=1e-3 * gradient.abs().max(), err_msg=name)


def test_training_beats_the_start_and_the_summary_has_both_scores(tuned, embedder):
    folder, model = tuned
    start, end = (bj.evaluate(bert, pairs(40, 1))["ndcg_at_10"] for bert in (embedder, folder))
    assert (model.summary["start_ndcg_at_10"], model.summary["ndcg_at_10"]) == pytest.approx((start, end))
    assert end > start + 0.1


def test_sentence_transformers_gives_the_exports_vectors_and_scores(tuned, embedder, tmp_path):
    (folder, model), dev = tuned, pairs(40, 1)
    theirs, texts = theirs_of(folder, tmp_path / "hf"), [pair["passage"] for pair in dev]
    np.testing.assert_allclose(
        model.embed(texts, prompt="document"), theirs.encode_document(texts), atol=1e-5
    )
    assert not np.allclose(model.embedder.projections[0].weight, embedder.embedder.projections[0].weight)

    dev += [
        {"query": first["query"], "passage": second["passage"]}
        for first, second in zip(dev[:9], dev[9:18], strict=True)
    ]
    right = {pair["query"]: {p["passage"] for p in dev if p["query"] == pair["query"]} for pair in dev}
    corpus, queries = ({text: text for text in some} for some in (texts, right))
    for cut in None, 4:
        expected = evaluation.InformationRetrievalEvaluator(queries, corpus, right, truncate_dim=cut)(theirs)
        scores = bj.evaluate(model, dev, dimensions=cut)
        for name in "ndcg_at_10", "mrr_at_10", "recall_at_1":
            assert scores[name] == pytest.approx(expected["cosine_" + name.replace("_at_", "@")])

    ranked = model.rank(dev[0]["query"], texts, top_k=3)
    cosines = theirs.similarity(theirs.encode_query(dev[0]["query"]), theirs.encode_document(texts))[0]
    assert [found["index"] for found in ranked] == cosines.topk(3).indices.tolist()


def test_an_embedders_run_resumes_to_the_same_weights(embedder, tmp_path, monkeypatch):
    call = {"task": "embed", "train": pairs(320), "dev": pairs(40, 1), "save_every": 7} | QUICK
    with monkeypatch.context() as patch:
        patch.setattr(
            "bertjax.training.fit._all_finite", lambda state, calls=[]: calls.append(0) or len(calls) < 2
        )
        with pytest.raises(bj.UsageError, match="diverged at step 14"):
            bj.finetune(embedder, out=tmp_path / "cut", **call)
    with pytest.raises(bj.UsageError, match="query=q , not x"):
        bj.finetune(embedder, out=tmp_path / "cut", query_prompt="x", **call)
    resumed, whole = (bj.finetune(embedder, out=tmp_path / name, **call) for name in ("cut", "whole"))
    assert_trees_close(weights(resumed), weights(whole), 1e-6)


def test_a_narrower_student_learns_a_teachers_vectors_from_texts(embedder, tmp_path):
    rng = random.Random(0)
    texts, new = ([toy_sentence(rng) for _ in range(count)] for count in (200, 20))
    start = lively_bert(width=8)
    student = bj.finetune(
        start, task="embed", train=[*texts, ""], teacher=embedder, out=tmp_path / "run", **QUICK
    )
    assert student.summary["cosine"] > student.summary["start_cosine"] + 0.3
    vectors = theirs_of(tmp_path / "run", tmp_path / "hf").encode(new)
    assert (vectors * embedder.embed(new)).sum(1).mean() > 0.7


def test_a_pretrained_model_is_scored_on_pairs_as_an_embedder(run, tmp_path):
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs(40))))
    assert bj.evaluate(run, tmp_path / "pairs.jsonl")["recall_at_1"] > 0.3


def test_a_reranker_keeps_its_head_and_a_cross_encoder_gives_its_scores(embedder, tmp_path):
    start, dev = lively_bert(TaskConfig("regress", 32, gives_logit=True)), pairs(20, 1)
    model = bj.finetune(
        start, task="rerank", train=pairs(60), dev=dev, embedder=embedder, out=tmp_path / "run", **QUICK
    )
    for bert, name in (start, "start_mrr_at_10"), (tmp_path / "run", "mrr_at_10"):
        assert bj.evaluate(bert, dev, embedder=embedder)["mrr_at_10"] == pytest.approx(model.summary[name])

    model.export_hf(tmp_path / "hf")
    query, passages = dev[0]["query"], [pair["passage"] for pair in dev]
    expected = CrossEncoder(str(tmp_path / "hf"), device="cpu").rank(query, passages)
    ranked = bj.load(tmp_path / "hf").rank(query, passages)
    assert [found["index"] for found in ranked] == [found["corpus_id"] for found in expected]
    assert [found["score"] for found in ranked] == pytest.approx(
        [found["score"] for found in expected], abs=1e-5
    )


def test_a_new_reranker_learns_labelled_pairs(run, tmp_path):
    rng = random.Random(0)
    queries = [toy_sentence(rng, 4, 5) for _ in range(100)]
    words = {"no": WORDS[:10], "yes": WORDS[10:]}
    rows = [
        {"query": q, "passage": rng.choice(words[label]), "label": label}
        for q in queries
        for label in ("no", "yes")
    ]
    assert (
        bj.finetune(
            run, task="rerank", train=rows, out=tmp_path, **QUICK | {"epochs": 10, "lr": 0.003}
        ).summary["recall_at_1"]
        == 1
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"matryoshka": [12]}, "below the vectors' 12"),
        ({"batch_size": 1}, "there would be none"),
        ({"metric": "spearman"}, "metric must be one of ndcg_at_10"),
        ({"negatives": 2}, "--negatives would do nothing"),
        ({"embedder": "x"}, "only for the task rerank"),
    ],
)
def test_settings_that_cannot_work_are_refused(changes, message, embedder, tmp_path):
    with pytest.raises(bj.UsageError, match=message):
        bj.finetune(embedder, task="embed", train=pairs(30), out=tmp_path, **changes)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["roberta", "modernbert"])
def test_other_families_become_embedders_that_sentence_transformers_loads(family, tmp_path):
    start = their_toy(family, "MaskedLM", tmp_path / "start")
    model = bj.finetune(start, task="embed", train=pairs(100), out=tmp_path / "run", **QUICK)
    texts = [pair["passage"] for pair in pairs(9, 1)]
    np.testing.assert_allclose(model.embed(texts), theirs_of(model, tmp_path / "hf").encode(texts), atol=1e-4)


@pytest.mark.slow
def test_devices_passes_and_processes_do_not_change_an_embedder(embedder, tmp_path):
    embedder.export_hf(tmp_path / "start")
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs(160))))
    settings = {
        "task": "embed",
        "train": tmp_path / "pairs.jsonl",
        "epochs": 1,
        "lr": 0.003,
        "precision": "float32",
    }
    alone = bj.finetune(tmp_path / "start", out=tmp_path / "one", **settings)
    assert alone.summary["best_epoch"] == 1
    arguments = "finetune", tmp_path / "start", *flags(settings), "--out"
    finish(command(*arguments, tmp_path / "eight", "--accumulate", 2, devices=8))
    with hosts(2, *arguments, tmp_path / "two") as processes:
        list(map(finish, processes))
    for name in "eight", "two":
        assert_trees_close(weights(tmp_path / name), weights(tmp_path / "one"), 5e-4)
