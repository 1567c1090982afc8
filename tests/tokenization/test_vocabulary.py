import json
import unicodedata

import pytest

import bertjax as bj
from bertjax.data.sources.demo import demo_text
from tests.helpers import command, finish, trained_tokenizer


def test_separate_processes_train_the_same_vocabulary(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(demo_text()[:200_000])
    results = [
        finish(command("prepare", text, "--out", tmp_path / n, "--vocab-size", 900, "--json")) for n in "ab"
    ]
    assert json.loads(results[0][0])["vocab_size"] == 900
    for name in "vocab.txt", "tokens.bin", "corpus.json":
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


@pytest.mark.parametrize("words", ["が か", "한국어 말", "น้ำ นา", "हिंदी हदी", "café cafe"])
def test_marks_that_carry_meaning_survive(words):
    tokenizer = trained_tokenizer([words] * 3, 100)
    (ids,) = tokenizer.encode([words])
    assert unicodedata.is_normalized("NFC", words) and tokenizer.decode(ids) == words


def test_thousands_of_characters_are_all_covered():
    kanji = "".join(map(chr, range(0x4E00, 0x4E00 + 3000)))
    tokenizer = trained_tokenizer([kanji, "some words", *[kanji[:2000]] * 100], 4000)
    assert tokenizer.special_id("unk") not in tokenizer.encode([kanji])[0]
    with pytest.raises(bj.UsageError, match="needs 3005 or more"):
        trained_tokenizer([kanji], 2000)


def test_frequent_words_become_tokens_and_case_is_a_choice():
    texts = ["Common " * 500, "rare unusual seldom"]
    assert "common" in trained_tokenizer(texts, 40).vocabulary
    assert "unusual" not in trained_tokenizer(texts, 40).vocabulary
    assert "Common" in trained_tokenizer(texts, 42, lowercase=False).vocabulary
