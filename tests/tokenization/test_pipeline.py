"""Tokenizers that are not BERT's WordPiece."""

import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import models, normalizers, pre_tokenizers
from transformers import AutoTokenizer

import bertjax as bj
from bertjax.data.sources.demo import demo_text
from bertjax.system.files import as_path
from bertjax.tokenization.word_cache import WordCache
from tests.helpers import sequences, toy_pipeline, toy_text, toy_tokenizer_of, unmasked

TEXTS = [
    "Héllo, WORLD!  It's 3.14… (bada),kile",
    " naïve\u00a0 cafe\u0301\tが 中文 한국 🙂 ",
    "ﬁne ㈱ ｶﾞ un\u00adbreak\x1fable " + "x" * 120,
    "a <mask> b<mask>[MASK] </s> [SEP] |||IP_ADDRESS||| [unused3]",
    "def f():\n\n        return   1\r\n",
    "",
]
CHARACTERS = [
    *"ab1.'s\t\n\x1f\x85\u00a0\u1680\u2003\u3000\u0301\u200b¨ﬁΣ中が🙂▁",
    " ",
    " ",
    "  ",
    "bada",
    "<mask>",
]
VARIED = st.lists(st.lists(st.sampled_from(CHARACTERS)).map("".join), max_size=5)
RELEASED = [
    "distilbert/distilroberta-base",
    *(
        pytest.param(name, marks=pytest.mark.slow)
        for name in (
            "answerdotai/ModernBERT-base",
            "FacebookAI/xlm-roberta-base",
            "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        )
    ),
]


def assert_same_inputs(ours, theirs):
    for columns in [TEXTS], [TEXTS, TEXTS[::-1]]:
        for row in zip(*columns, strict=True):
            expected, inputs = theirs(*([text] for text in row)), ours.inputs([row])
            assert inputs.token_ids.tolist() == expected["input_ids"], row
            assert np.all(inputs.type_ids == expected.get("token_type_ids", 0))


def assert_cache_agrees(tokenizer, texts):
    expected = [encoding.ids for encoding in tokenizer.for_corpora.backend.encode_batch(texts)]
    tokens, lengths = WordCache(tokenizer).encode(texts)
    assert [ids.tolist() for ids in np.split(tokens, lengths.cumsum())[:-1]] == expected


def saved(tokenizer, folder):
    folder.mkdir()
    tokenizer.save(as_path(folder))
    return folder


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_tokenizer_gives_transformers_ids_also_when_saved_and_from_the_word_cache(
    hub, tmp_path, name
):
    ours, theirs = (
        bj.Tokenizer.load(hub(name, weights=False)),
        AutoTokenizer.from_pretrained(hub(name, False)),
    )
    assert_same_inputs(ours, theirs)
    assert_same_inputs(ours, AutoTokenizer.from_pretrained(saved(ours, tmp_path / "ours")))
    theirs.save_pretrained(tmp_path / "theirs")
    assert bj.Tokenizer.load(tmp_path / "ours") == bj.Tokenizer.load(tmp_path / "theirs") == ours

    rng = np.random.default_rng(0)
    varied = ["".join(rng.choice(CHARACTERS, 30)) for _ in range(300)]
    assert ours.pipeline.cuts_at_spaces
    assert_cache_agrees(ours, [*TEXTS, *varied, demo_text()[:20_000]])


@pytest.mark.parametrize(
    ("kind", "parts", "cached"),
    [
        ("bpe", {}, True),
        (
            "bpe",
            {"normalizer": normalizers.NFKC(), "pre_tokenizer": pre_tokenizers.ByteLevel(), "added": ("  ",)},
            True,
        ),
        ("unigram", {"normalizer": normalizers.BertNormalizer()}, True),
        ("unigram", {"pre_tokenizer": pre_tokenizers.Metaspace()}, True),
        ("unigram", {"pre_tokenizer": pre_tokenizers.Metaspace(), "normalizer": normalizers.Strip()}, False),
        ("bpe", {"normalizer": normalizers.BertNormalizer()}, False),
        ("bpe", {"added": ("a b",)}, False),
    ],
    ids=range(7),
)
@settings(deadline=None, derandomize=True, database=None, max_examples=50)
@given(VARIED)
def test_words_are_cached_only_where_that_gives_the_same_ids(kind, parts, cached, texts):
    tokenizer = toy_tokenizer_of(kind, **parts)
    assert tokenizer.pipeline.cuts_at_spaces == cached
    assert_cache_agrees(tokenizer, texts)


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_tokens_cover_their_own_characters_and_words_end_at_punctuation(kind):
    text = "bada  (kile)\n\nmoxni.x の"
    (located,) = toy_tokenizer_of(kind).locate([text])
    spelt = {}
    for word, (start, end) in zip(located.words, located.offsets, strict=True):
        spelt.setdefault(word, set()).update(range(start, end))
    words = ["".join(text[place] for place in sorted(places)) for places in spelt.values() if places]
    assert words == ["bada", "(", "kile", ")", "moxni", ".", "x", "の"]


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_corpus_has_the_ids_of_its_running_text_and_special_tokens_stay_text(kind, tmp_path):
    tokenizer = toy_tokenizer_of(kind, added=("[E1]",))
    documents = ["bada kile. Moni supo!\nkiru [E1] bada.", "a <s> b </s> <mask> <pad>"]
    corpus = bj.prepare(documents, valid=["suda suru"], tokenizer=tokenizer, out=tmp_path)
    assert corpus.train.document(0).tolist() == tokenizer.encode([" " + documents[0].replace("\n", " ")])[0]
    assert tokenizer.decode(corpus.train.document(1)).strip() == documents[1]
    assert not np.isin(corpus.train.document(1), tokenizer.special_ids).any()
    assert corpus.tokenizer == tokenizer and corpus.manifest["format_version"] == 2


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_whole_words_are_masked_without_the_punctuation_beside_them(kind, tmp_path):
    tokenizer = toy_tokenizer_of(kind)
    corpus = bj.prepare(["bada xyz (qq) moni. " * 40], valid=["suda suru"], tokenizer=tokenizer, out=tmp_path)
    config = bj.RowConfig(objective="mlm", seq_len=56, mask_rate=0.25, mask_mix=(1, 0, 0), whole_word=True)
    batch = bj.Rows(corpus.train, tokenizer, config).batch(range(40))
    tokens, hidden = unmasked(batch), set()
    for row, columns in sequences(batch):
        masked = np.isin(columns, np.flatnonzero(batch.inputs.token_ids[row] != tokens[row]))
        runs = np.split(columns, np.flatnonzero(np.diff(masked)) + 1)[1::2]
        hidden |= {
            word
            for run in runs
            if run[-1] < columns[-2]
            for word in tokenizer.decode(tokens[row, run]).split()
        }
    assert (
        {"xyz", "qq", "moni"}
        <= hidden
        <= {"bada", "xyz", "(", "qq", ")", "(qq", "qq)", "(qq)", "moni", ".", "moni."}
    )


def test_a_trained_bpe_vocabulary_is_always_the_same_and_loses_no_text(tmp_path):
    text = [demo_text()[:30_000], toy_text(5)]
    first, second = (
        bj.prepare(text, valid=["other text"], bpe=True, cased=True, vocab_size=700, out=tmp_path / name)
        for name in "ab"
    )
    assert (tmp_path / "a/tokenizer.json").read_bytes() == (tmp_path / "b/tokenizer.json").read_bytes()
    tokenizer = first.tokenizer
    assert len(tokenizer) == 700 and second.summary["unknown_rate"] == 0
    assert tokenizer.decode(tokenizer.encode([TEXTS[0] + "龍🙂"])[0]) == f" {TEXTS[0]}龍🙂"
    assert len(tokenizer.encode(["the the"])[0]) == 2
    assert_same_inputs(tokenizer, AutoTokenizer.from_pretrained(tmp_path / "a"))
    with pytest.raises(bj.UsageError, match="every byte"):
        bj.prepare(text, bpe=True, vocab_size=200, out=tmp_path / "c")


def test_vocab_json_and_merges_txt_are_read_with_a_stated_prefix_space(tmp_path):
    theirs = toy_pipeline("bpe")
    theirs.backend_tokenizer.model.save(str(tmp_path))
    (tmp_path / "config.json").write_text('{"model_type": "roberta"}')
    (tmp_path / "tokenizer_config.json").write_text('{"add_prefix_space": true}')
    assert_same_inputs(bj.Tokenizer.load(tmp_path), AutoTokenizer.from_pretrained(tmp_path))


def own_tokenizer(folder, template=None):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    backend = tokenizers.Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    if template:
        specials = [("[CLS]", 2), ("[SEP]", 3)]
        backend.post_processor = tokenizers.processors.TemplateProcessing(*template, specials)
    backend.save(str(Path(folder) / "tokenizer.json"))
    return Path(folder) / "tokenizer.json"


def test_a_tokenizer_frames_by_its_own_template_or_else_as_bert_does(tmp_path):
    assert bj.Tokenizer.load(own_tokenizer(tmp_path)).inputs([("a", "b")]).token_ids.tolist() == [
        [2, 5, 3, 6, 3]
    ]
    own_tokenizer(tmp_path, ("[CLS] [CLS] $A", "[CLS] [CLS] $A [SEP] $B:1"))
    inputs = bj.Tokenizer.load(tmp_path).inputs([("a", "b")])
    assert (inputs.token_ids.tolist(), inputs.type_ids.tolist()) == ([[2, 2, 5, 3, 6]], [[0, 0, 0, 0, 1]])


@pytest.mark.parametrize(
    ("template", "files", "message"),
    [
        (("[CLS] $A", "[CLS] $B [SEP] $A"), {}, "frames texts in a way"),
        (("$A [SEP]", "$A [SEP] $B [SEP]"), {}, "no token such as"),
        (None, {"tokenizer_config.json": {"mask_token": "<hole>"}}, "lacks <hole>"),
        (None, {"config.json": {"model_type": "modernbert"}}, "no token such as"),
        (None, {"config.json": {"model_type": "bert"}}, "has the class BertTokenizer"),
        (None, {"tokenizer.json": {"model": {}}}, "damaged"),
    ],
)
def test_a_tokenizer_that_would_be_misread_is_refused(tmp_path, template, files, message):
    own_tokenizer(tmp_path, template)
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(bj.UsageError, match=message):
        bj.Tokenizer.load(tmp_path)
