import json
import shutil
import unicodedata

import pytest
from transformers import AutoTokenizer

import bertjax as bj
from bertjax.data.finetuning.windows import with_marks
from bertjax.data.sources.demo import demo_text
from bertjax.system.files import as_path
from bertjax.tokenization.mecab import Mecab
from tests.helpers import TINY_HUB_MODEL, trained_tokenizer

WEIGHTS = shutil.ignore_patterns("*.safetensors")
TEXTS = [
    "Héllo, WORLD!  It's 3.14…",
    "naïve\u00a0café\tが 中文 한국 🙂",
    "un\u00adbreak\x1fable " + "x" * 120,
    "",
]
TEXTS += ["ΟΔΟΣ İstanbul COVID19 covid19s new york"]


def assert_same_ids(ours, theirs):
    assert ours.encode(TEXTS) == theirs(TEXTS, add_special_tokens=False)["input_ids"]


@pytest.mark.parametrize("name", [TINY_HUB_MODEL, "google-bert/bert-base-cased"])
def test_a_hub_tokenizer_gives_the_ids_that_it_gives_in_transformers(hub, name):
    folder = hub(name, weights=False)
    assert_same_ids(bj.Tokenizer.load(name), AutoTokenizer.from_pretrained(folder))


@pytest.mark.parametrize("cased", [False, True])
def test_a_trained_tokenizer_survives_saving_here_and_in_transformers(tmp_path, cased):
    tokenizer = trained_tokenizer([demo_text()[:20_000], *TEXTS], 600, lowercase=not cased)
    tokenizer.save(as_path(tmp_path))
    assert bj.Tokenizer.load(tmp_path) == tokenizer
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert_same_ids(tokenizer, theirs)

    theirs.add_tokens(["covid19", "new york"])
    theirs.save_pretrained(tmp_path / "added")
    added = bj.Tokenizer.load(tmp_path / "added")
    assert len(added) == len(tokenizer) + 2
    assert_same_ids(added, theirs)
    (tmp_path / "again").mkdir()
    added.save(as_path(tmp_path / "again"))
    assert_same_ids(added, AutoTokenizer.from_pretrained(tmp_path / "again"))


def test_a_bare_vocabulary_file_keeps_its_casing_however_it_was_saved(tmp_path):
    lines = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "\u2028", "cat"]
    (tmp_path / "lower.txt").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    (tmp_path / "vocab.txt").write_text("\n".join([*lines, "Cat\n"]))
    assert bj.Tokenizer.load(tmp_path / "lower.txt").encode(["Cat"]) == [[6]]
    assert bj.Tokenizer.load(tmp_path / "vocab.txt").encode(["Cat"]) == [[7]]


@pytest.mark.parametrize("word", ["café", "が", "한"])
def test_a_bare_vocabulary_with_marks_keeps_them(tmp_path, word):
    (tmp_path / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", word]))
    assert bj.Tokenizer.load(tmp_path).encode([word]) == [[5]]


def test_other_kinds_of_tokenizer_are_refused(tmp_path):
    (tmp_path / "vocab.txt").write_text("just\nwords\n")
    with pytest.raises(bj.UsageError, match=r"lacks \[PAD\]"):
        bj.Tokenizer.load(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "XLMRobertaTokenizer"}')
    with pytest.raises(bj.UsageError, match="XLMRobertaTokenizer"):
        bj.Tokenizer.load(tmp_path)


def test_thai_phrases_of_any_length_survive_here_and_in_transformers(tmp_path):
    phrase = "น้ำในแม่น้ำเจ้าพระยาขึ้นสูงมากในปีนี้"
    tokenizer = trained_tokenizer([phrase, phrase * 5, *TEXTS], 300)
    tokenizer.save(as_path(tmp_path))
    assert bj.Tokenizer.load(tmp_path) == tokenizer
    (ids,) = tokenizer.encode([phrase * 20])
    assert tokenizer.decode(ids).replace(" ", "") == phrase * 20
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert_same_ids(tokenizer, theirs)
    pair = theirs(phrase * 20, phrase * 20)
    assert pair["input_ids"] == [2, *ids, 3, *ids, 3] and sum(pair["token_type_ids"]) == len(ids) + 1
    theirs.save_pretrained(tmp_path / "theirs")
    assert bj.Tokenizer.load(tmp_path / "theirs") == tokenizer


MARKED = ["a [E1] b[/E1] [unused1] [SEP] [sep] [MASK]c [PAD]", unicodedata.normalize("NFD", "café が 한국")]


def assert_agrees_with_its_original_and_its_copy(folder):
    ours, copy = bj.Tokenizer.load(folder), folder / "copy"
    copy.mkdir()
    ours.save(as_path(copy))
    for source in folder, copy:
        theirs = AutoTokenizer.from_pretrained(source)
        expected = theirs(MARKED, add_special_tokens=False)["input_ids"]
        assert ours.encode(MARKED) == bj.Tokenizer.load(source).encode(MARKED) == expected
        assert [found.ids for found in ours.locate(MARKED)] == expected
        assert ours.type_ids == ("token_type_ids" in theirs("a", "b"))
    return ours


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("tokenizer_config.json", {}),
        ("tokenizer_config.json", {"additional_special_tokens": ["[unused1]"]}),
        ("tokenizer_config.json", {"extra_special_tokens": ["[unused1]"], "split_special_tokens": True}),
        ("tokenizer_config.json", {"tokenizer_class": "DistilBertTokenizer"}),
        ("tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", "do_lower_case": True}),
        ("special_tokens_map.json", {"additional_special_tokens": ["[unused1]"]}),
    ],
)
def test_a_hub_tokenizer_follows_its_settings_as_transformers_does(hub, tmp_path, file, settings):
    folder = shutil.copytree(
        hub("google-bert/bert-base-cased", weights=False), tmp_path / "model", ignore=WEIGHTS
    )
    before = json.loads((folder / file).read_text()) if (folder / file).exists() else {}
    (folder / file).write_text(json.dumps(before | settings))
    assert_agrees_with_its_original_and_its_copy(folder)


@pytest.mark.parametrize("rules", [{}, {"mecab": Mecab(), "split_cjk": False}], ids=["bert", "mecab"])
def test_added_special_tokens_stay_whole_in_a_model_and_in_a_corpus(tmp_path, rules):
    trained_tokenizer(MARKED, 200, **rules).save(as_path(tmp_path))
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    theirs.add_special_tokens({"additional_special_tokens": ["[E1]", "[/E1]"]})
    theirs.save_pretrained(tmp_path / "added")
    ours = assert_agrees_with_its_original_and_its_copy(tmp_path / "added")
    corpus = bj.prepare(["a [E1] b [SEP]"], valid=["c b"], tokenizer=ours, out=tmp_path / "corpus")
    assert [ours.vocabulary[token_id] for token_id in corpus.train.document(0)][:4] == ["a", "[E1]", "b", "["]


def test_a_trained_vocabulary_reads_decomposed_text_as_composed_also_in_transformers(tmp_path):
    composed = "データがあります café 한국"
    both = [composed, unicodedata.normalize("NFD", composed)]
    bj.prepare([composed], valid=["café が"], out=tmp_path)
    ours, theirs = bj.Tokenizer.load(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    first, second = ours.encode(both)
    assert first == second and ours.special_id("unk") not in first
    assert theirs(both, add_special_tokens=False)["input_ids"] == [first, first]
    assert with_marks(both[1], 0, ours.locate(both)[1].offsets[-1, 1]) == (0, len(both[1]))
