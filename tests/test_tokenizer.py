import pytest
from transformers import AutoTokenizer

import bertjax as bj
from bertjax.data.demo import demo_text
from bertjax.files import as_path
from tests.helpers import TINY_HUB_MODEL, trained_tokenizer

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


def test_a_special_token_written_in_text_stays_text():
    tokenizer = trained_tokenizer(["a [SEP] [MASK] [CLS] b"], 100, lowercase=False)
    (ids,) = tokenizer.encode(["a [SEP] [MASK] b"])
    assert [tokenizer.vocabulary[each] for each in ids] == ["a", "[", "SEP", "]", "[", "MASK", "]", "b"]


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
