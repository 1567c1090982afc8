import json
import unicodedata

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import bertjax as bj
from bertjax.system.files import as_path
from tests.helpers import SMALL_RUN

TEXTS = [
    "東京都に住む猫が、きのう大阪へ行った。",
    "ｶﾞｲﾄﾞのＴａｒｏさんは㈱ミケの社員です…　ΟΔΟΣ İzmir ①",
    "すもももももももものうち。\n  Hello, World! か\u3099っこう",
    "",
]
UNSEEN = ["齟齬のある新型コロナ🙂", "あ" * 300]


@pytest.fixture(scope="module")
def japanese(tmp_path_factory):
    folder = tmp_path_factory.mktemp("japanese")
    return bj.prepare(TEXTS, valid=["猫が行った。", "社員です。"], out=folder, mecab=True)


def ids_of(theirs, texts=TEXTS + UNSEEN):
    return theirs(texts, add_special_tokens=False)["input_ids"]


def test_a_trained_vocabulary_has_words_and_exports_with_the_same_ids(japanese, tmp_path):
    assert {"東京", "大阪", "ガイド", "が"} <= set(japanese.tokenizer.vocabulary)
    bj.pretrain(japanese, out=tmp_path / "run", **SMALL_RUN | {"steps": 1}).export_hf(tmp_path / "hf")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert type(theirs) is transformers.BertJapaneseTokenizer
    assert bj.load(tmp_path / "run").tokenizer.encode(TEXTS + UNSEEN) == ids_of(theirs)


@pytest.mark.parametrize(
    "options",
    [
        {"word_tokenizer_type": "mecab"},
        {"word_tokenizer_type": "mecab", "do_lower_case": True, "mecab_kwargs": {"mecab_dic": "unidic_lite"}},
        {"word_tokenizer_type": "mecab", "subword_tokenizer_type": "character"},
        {},
        {"do_lower_case": True},
    ],
    ids=json.dumps,
)
def test_a_model_saved_with_transformers_japanese_tokenizer_loads(japanese, tmp_path, options):
    theirs = transformers.BertJapaneseTokenizer(str(japanese.path / "vocab.txt"), **options)
    theirs.add_tokens(["新型コロナ"])
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=len(theirs), **shape)).eval()
    theirs.save_pretrained(tmp_path), model.save_pretrained(tmp_path)
    bert = bj.load(tmp_path)
    # Without MeCab, it differs from BertTokenizer in composing accents, and in the final sigma.
    texts = UNSEEN + (TEXTS if "word_tokenizer_type" in options else [TEXTS[0], "Hello, ｶﾞｲﾄﾞのTaro!"])
    expected = ids_of(theirs, texts)
    assert bert.tokenizer.encode(texts) == [text.ids for text in bert.tokenizer.locate(texts)] == expected
    vector = model(**theirs(TEXTS[0], return_tensors="pt")).last_hidden_state.mean(1)
    torch.testing.assert_close(torch.tensor(bert.embed(TEXTS[:1])), vector, atol=1e-4, rtol=0)
    bert.export_hf(tmp_path / "again")
    assert ids_of(transformers.AutoTokenizer.from_pretrained(tmp_path / "again"), texts) == expected
    assert bj.Tokenizer.load(tmp_path / "again") == bert.tokenizer


def test_offsets_index_the_text_as_it_was_given(japanese):
    text = "㈱の  ｶﾞｲﾄﾞ　İzmir、Ｔａｒｏ"
    ((ids, offsets, _),) = japanese.tokenizer.locate([text])
    found = {japanese.tokenizer.vocabulary[n]: text[a:b] for n, (a, b) in zip(ids, offsets, strict=True)}
    assert (found["株"], found["ガイド"], found["taro"], found["、"]) == ("㈱", "ｶﾞｲﾄﾞ", "Ｔａｒｏ", "、")


@settings(deadline=None, derandomize=True, database=None)
@given(st.text("猫がかｶﾞ\u3099㈱…ＴİΣa \u3000\0\n🙂\u1112\u1161\u11ab", max_size=12))
def test_each_token_is_found_where_its_offsets_say(japanese, text):
    tokenizer = japanese.tokenizer
    ((ids, offsets, _),) = tokenizer.locate([text])
    assert [ids] == tokenizer.encode([text]) and sorted(offsets.tolist()) == offsets.tolist()
    for token, (start, end) in zip(map(tokenizer.vocabulary.__getitem__, ids), offsets, strict=True):
        source = unicodedata.normalize("NFKC", text[start:end]).lower()
        assert token == "[UNK]" or token.removeprefix("##").replace("ς", "σ") in source.replace("ς", "σ")


def test_a_text_too_long_for_mecab_is_read_whole(japanese):
    short, long = japanese.tokenizer.encode([TEXTS[0], TEXTS[0] * 30_000])
    assert long == short * 30_000


def test_other_japanese_tokenizers_are_refused_by_name(japanese, tmp_path):
    japanese.tokenizer.save(as_path(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text('{"word_tokenizer_type": "sudachi"}')
    with pytest.raises(bj.UsageError, match="word_tokenizer_type='sudachi'"):
        bj.Tokenizer.load(tmp_path)
