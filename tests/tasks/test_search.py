import random

import numpy as np
import pytest
from sklearn.metrics import ndcg_score

import bertjax as bj
from bertjax.data.finetuning.batching import Epochs
from bertjax.data.finetuning.matches import Matches
from bertjax.tasks.search.mining import bm25, judged_pairs
from bertjax.tasks.search.ranking import ranking_scores, similarities
from tests.helpers import read_examples, toy_sentence, toy_tokenizer


def read(data, **settings):
    return [(*example.texts, example.label) for example in read_examples("embed", data, **settings)]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"Anchor": "a", "Positive": "b"}, [("a", "b", ())]),
        ({"question": "a", "context": "b", "answers": ["c"]}, [("a", "b", ())]),
        ({"question": "a", "answer": "reject"}, [("a", "reject", ())]),
        ({"query": "a", "passage": "[1, 2]"}, [("a", "[1, 2]", ())]),
        (
            {"query": "a", "positive": "b", "negative_1": "c", "negative_2": "", "score": 9},
            [("a", "b", ("c",))],
        ),
        (
            {"query": "a", "pos": ["b", "c"], "neg": ["d", "e", "f"]},
            [("a", "b", ("d", "f")), ("a", "c", ("e",))],
        ),
        ({"sentence1": "a", "sentence2": "b", "score": "4,5"}, [("a", "b", 4.5)]),
        ({"query": "a", "passage": "b", "label": "Yes"}, [("a", "b", ())]),
        (("a", "b"), [("a", "b", ())]),
    ],
)
def test_pairs_are_read_by_their_usual_names(record, expected):
    assert read([record]) == expected


def test_labels_of_no_and_yes_are_scores():
    assert read([{"query": "a", "passage": p, "label": p == "b"} for p in "bc"]) == [
        ("a", "b", 1),
        ("a", "c", 0),
    ]


def test_a_table_as_a_spreadsheet_saves_it_gives_the_same_pairs(tmp_path):
    (tmp_path / "pairs.csv").write_bytes(
        "\ufeffMy pairs\r\nQUERY;Passage;Hard negative\r\n\r\na;b;c\r\nd;e;\r\n".encode()
    )
    assert read(tmp_path / "pairs.csv") == [("a", "b", ("c",)), ("d", "e", ())]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "a"}, "no obvious column for the passage"),
        ({"query": "a", "passage": " "}, "the passage is missing"),
        ({"premise": "a", "hypothesis": "b", "label": "neutral"}, "neutral"),
        ({"query": "a", "passage": "b", "label": 0}, "every pair is marked as wrong"),
        ({"query": "a", "passage": "b", "negatives": ["c"] * 257}, "over 256 negatives"),
    ],
)
def test_pairs_that_cannot_be_used_are_refused(record, message):
    with pytest.raises(bj.UsageError, match=message):
        read([record])


def test_ndcg_is_scikit_learns_with_graded_gains():
    rng = np.random.default_rng(0)
    scores, gains = rng.random((50, 40)), rng.integers(1, 4, (50, 40)) * (rng.random((50, 40)) < 0.3)
    right = [{place: gain for place, gain in enumerate(row) if gain} for row in gains]
    assert ranking_scores(scores, right)["ndcg_at_10"] == pytest.approx(ndcg_score(gains, scores, k=10))


def test_a_model_that_scores_all_alike_finds_nothing():
    assert set(ranking_scores([np.zeros(20)], [{0: 1}]).values()) == {0}


def test_similarities_are_made_a_block_at_a_time():
    queries, passages = np.ones((2**20, 2), np.float32), np.ones((2**20, 2), np.float32)
    first = next(similarities(queries, passages, "cosine"))
    assert first.base.nbytes <= 2**26 and first == pytest.approx(1)


def test_bm25_follows_its_formula():
    passages = ["bada bada bale", "bale bani", "bani bapo baru kida"]
    rarity, damping = np.log(1 + 2.5 / 1.5), 1.2 * (0.25 + 0.75 * 3 / 3)
    (row,) = bm25(toy_tokenizer(), ["bada"], passages)
    assert row == pytest.approx([rarity * 2 / (2 + damping), 0, 0])


def test_a_right_passage_is_never_mined_as_wrong_however_it_is_spelt():
    pairs = [
        ("bada", "bada bale"),
        ("bada", "bada bani"),
        ("kida", "BADA  bale"),
        ("kile", "bada kile"),
        ("moda", "bada"),
    ]
    examples, tokenizer = read_examples("rerank", [*pairs, ("mole", "suda")]), toy_tokenizer()
    judged = judged_pairs(examples, lambda *texts: bm25(tokenizer, *texts), tokenizer, 1)
    scores = {pair.texts[1]: pair.label for pair in judged if pair.texts[0] == "bada"}
    assert scores == {"bada bale": 1, "bada bani": 1, "bada kile": 0}


@pytest.mark.parametrize("seed", range(5))
def test_a_step_has_each_text_once_and_a_query_has_only_wrong_rivals(seed):
    rng, tokenizer = random.Random(seed), toy_tokenizer()
    pool = [toy_sentence(rng) for _ in range(30)]
    rows = [rng.sample(pool, rng.randint(2, 4)) for _ in range(50)]
    members = [[("q", row[0].upper()), *(("p", text) for text in row[1:])] for row in rows]
    related = {
        pair for query, passage, *_ in rows for pair in [(query, passage), (passage, query), (query, query)]
    }
    matches = Matches(members, None, tokenizer, 30)
    texts = [(prompt, text.lower()) for prompt, text in matches.texts]
    units = [bj.Unit(tokenizer.encode([text])[0], (), (0,), (0,), (1,)) for _, text in texts]
    epochs, seen = Epochs(units, 12, 1, seed, 32, matches.members), []

    for step in range(epochs.per_epoch):
        placement, numbers = epochs.placement(step), epochs.examples(step)
        slots = placement.shape.slots
        at = {
            row * slots + n: texts[unit]
            for row, own in enumerate(placement.rows)
            for n, unit in enumerate(own)
        }
        assert sorted(at.values()) == sorted({(p, text.lower()) for n in numbers for p, text in members[n]})
        links, weights = matches.links(numbers, placement, epochs.batch_size)
        real = weights > 0
        for n, query, right, bits in zip(
            numbers, links.query[real], links.passage[real], links.rivals[real], strict=True
        ):
            assert (at[query], at[right]) == (("q", rows[n][0]), ("p", rows[n][1]))
            wrong = {text for m in numbers for text in rows[m][1:] if (rows[n][0], text) not in related}
            assert sorted(at[slot] for slot in np.flatnonzero(np.unpackbits(bits))) == [
                ("p", t) for t in sorted(wrong)
            ]
        seen += list(numbers)
    assert sorted(seen) == list(range(50))


def test_only_a_query_without_wrong_passages_gets_mined_ones():
    records = [{"query": "bada", "passage": "bale", "negative": "bani"}, {"query": "kida", "passage": "kile"}]
    examples, tokenizer = read_examples("rerank", records), toy_tokenizer()
    judged = judged_pairs(examples, lambda *texts: bm25(tokenizer, *texts), tokenizer, 5)
    wrong = {pair.texts for pair in judged if not pair.label}
    assert wrong == {("bada", "bani"), ("kida", "bale"), ("kida", "bani")}
