import csv
import gzip
import io
import json

import datasets
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bertjax as bj
from bertjax.data.finetuning.labels import Numbering, class_names
from tests.helpers import read_examples

ROWS = [
    ("Good, really; good", "yes"),
    ('"Awful", she said', "no"),
    ("two\nlines\tand a tab", "no"),
    ("NA", "yes"),
    ("null", "NA"),
    ("café \u2028 日本語 😀", "yes"),
]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]


def written(rows, header=("text", "label"), **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return out.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, content, task="classify", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [
            (*example.texts, example.label) for example in read_examples(task, tmp_path / name, **options)
        ]

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", written(ROWS)),
        ("a.csv", written(ROWS, delimiter=";")),
        ("a.csv", written(ROWS, delimiter="|", quoting=csv.QUOTE_ALL)),
        ("a.tsv", written(ROWS, delimiter="\t")),
        ("A.CSV", written(ROWS, delimiter="\t").rstrip()),
        ("a.txt", "\ufeff" + written(ROWS, lineterminator="\r\n")),
        ("a.csv", written([(), ("", ""), *ROWS[:2], (" ",), *ROWS[2:], ()])),
        ("a.csv", 'Reviews, "2026"\n,\n' + written(ROWS, (" Text ", "LABEL"))),
        ("a.csv", "sep=;\nText;\n" + written(ROWS, delimiter=";")),
        ("a.csv", written(ROWS[:3]) + "\ufeff" + written(ROWS[3:])),
        ("a.csv", written([(n, b, a, "") for n, (a, b) in enumerate(ROWS)], ("", "Sentiment", "Review", ""))),
        ("a.csv.gz", gzip.compress(written(ROWS).encode(), mtime=0)),
        ("a.json", json.dumps(RECORDS)),
        ("a.json", "\ufeff" + json.dumps({"version": 1, "data": RECORDS}, indent=2)),
        ("a.json", pd.DataFrame(RECORDS).to_json()),
        ("a.json", "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)),
        ("a.jsonl", "\n".join(json.dumps({"Label": label, "TEXT": text}) for text, label in ROWS)),
        ("a.parquet", pd.DataFrame(RECORDS).to_parquet()),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_a_table_reads_the_same_however_it_was_saved(read, name, content):
    assert read(name, content) == ROWS


@pytest.mark.parametrize(
    "make",
    [
        list,
        iter,
        pa.Table.from_pylist,
        pd.DataFrame,
        datasets.Dataset.from_list,
        lambda rows: pd.DataFrame(rows).to_dict("list"),
    ],
)
def test_records_in_python_read_like_a_file(make):
    assert [(*example.texts, example.label) for example in read_examples("classify", make(RECORDS))] == ROWS


cells = st.text("ab ,;\"\n'", min_size=1).map(str.strip).filter(bool)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(cells, st.sampled_from("01")), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.booleans(),
)
def test_whatever_a_csv_writer_writes_is_read_back(tmp_path_factory, rows, separator, label_first):
    path, order = tmp_path_factory.getbasetemp() / "written.csv", -1 if label_first else 1
    path.write_text(written([row[::order] for row in rows], ("text", "label")[::order], delimiter=separator))
    assert [(*example.texts, example.label) for example in read_examples("classify", path)] == rows


def test_quotes_in_an_unquoted_tsv_are_text_and_merge_no_rows(read):
    rows = [('"It opens here', "0"), ("plain", "1"), ('and closes here"', "0"), ('"whole"', "1")]
    assert read("a.tsv", "".join(f"{a}\t{b}\n" for a, b in [("sentence", "label"), *rows])) == rows


def test_columns_can_be_named_and_a_header_can_be_given(read):
    assert read("a.csv", "title\nx,y,z\na,b,1\n", text_column="Y", pair_column="x", label_column="z") == [
        ("b", "a", "1")
    ]
    assert read("a.csv", "1,first\n0,second\n", header=["label", "text"]) == [("first", "1"), ("second", "0")]


def test_colas_headerless_file_is_read_with_or_without_a_title(read):
    rows = "gj04\t1\t\tIt rains.\ngj04\t0\t*\tRains it.\n"
    assert (
        read("a.tsv", rows, "cola")
        == read("a.tsv", f"CoLA\n{rows}", "cola")
        == [("It rains.", "1"), ("Rains it.", "0")]
    )


def test_a_hugging_face_datasets_class_names_are_kept_also_in_parquet(tmp_path):
    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["legit", "fraud"])
    )
    dataset = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, 0, -1]}, features)
    dataset.select([0, 1]).to_parquet(tmp_path / "a.parquet")
    for data in dataset.select([0, 1]), tmp_path / "a.parquet":
        labels = [example.label for example in read_examples("classify", data)]
        assert labels == ["fraud", "legit"] and class_names(labels) == ("legit", "fraud")
        assert [Numbering(["LABEL_0", "LABEL_1"]).get(label) for label in labels] == [1, 0]
    assert [example.texts for example in read_examples("classify", dataset)] == [("a",), ("b",)]
    with pytest.raises(bj.UsageError, match="splits train"):
        read_examples("classify", datasets.DatasetDict(train=dataset))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text,label\n"a\nb",1\nc,\n', "a.csv, row 3: the label is missing"),
        ("a.csv", "Title\n\ntext,label\n ,1\n", "a.csv, row 4: the text is missing"),
        ("a.csv", "text,label\na, b,1\n", "row 2: it has 3 cells, and the header 2"),
        ("a.csv", 'text,label\na,1\n"b,0\nc,1\n', "row 3: a quoted cell is not closed"),
        ("a.csv", "Title\nfoo;label\na;1\nb;0\n", "'foo', 'label'. Name it with --text-column"),
        ("a.csv", "text,foo\na,1\n", "'text', 'foo'. Name it with --label-column"),
        ("a.csv", "review,comment,label\na,b,1\n", "both review and comment. Choose one with --text-column"),
        ("a.csv", "text,Text,label\na,b,1\n", "more than one column text"),
        ("a.csv", "text,label,notes\na,1,\nb, c,1,\n", "row 3: it has 4 cells"),
        ("a.csv", "text,label\n", "holds no examples"),
        ("a.csv", "\n \n", "is empty"),
        ("a.csv", "text,label\ncafé,1\n".encode("cp1252"), "not utf-8.*--encoding"),
        ("a.csv", "text,label\na,1\n".encode("utf-16-le"), "not utf-8.*--encoding"),
        ("a.jsonl", '{"text": "a", "label": 1}\n\n{"text": "b"}', "line 3: the label is missing"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b", "la', "line 2: not valid JSON"),
        ("a.jsonl", '{"text": "a", "label": [1, 2]}', "one name or number"),
        ("a.jsonl", '{"text": ["a"], "label": 1}', "expected a text"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.parquet", "text,label", "is not Parquet"),
        ("a.xlsx", "PK", "Save it as CSV"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_table_gets_a_message_that_says_where(read, name, content, message):
    with pytest.raises(bj.UsageError, match=message):
        read(name, content)


def test_a_text_file_to_predict_on_keeps_every_line_and_a_single_column_its_commas(read):
    lines = ["text", "", 'a, "b"\tc\u2028d']
    assert [text for text, _ in read("a.txt", "\ufeff" + "\r\n".join(lines), labelled=False)] == lines
    assert [text for text, _ in read("a.csv", 'text\na, b\n"c\n""d"""\n', labelled=False)] == [
        "a, b",
        'c\n"d"',
    ]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["3,8", "1,250", "－２"], [3.8, 1.25, -2]),
        (["1,250.5", "2,000", "1e3"], [1250.5, 2000, 1000]),
        (["1,250", "2,000"], "may mark decimals or thousands"),
        (["1,5", "1.250"], "may mark decimals or thousands"),
        (["1", "nan"], 'row 3: the label "nan" is not a finite number'),
    ],
)
def test_a_comma_in_a_number_is_read_by_the_whole_column(read, values, expected):
    content = written([("a", value) for value in values], delimiter=";")
    if isinstance(expected, str):
        with pytest.raises(bj.UsageError, match=expected):
            read("a.csv", content, "regress")
    else:
        assert [value for _, value in read("a.csv", content, "regress")] == expected


WORDWISE = {
    "tokens": [["Ann", "Lee", "Bo", "#", ","], ["in", "Rome"]],
    "labels": [["B-PER", "I-PER", "B-PER", "O", "O"], ["O", "B-LOC"]],
}
TAGGED = [("Ann Lee Bo # ,", ((0, 7, "PER"), (8, 10, "PER"))), ("in Rome", ((3, 7, "LOC"),))]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("iob2.conll", "Ann\tB-PER\nLee\tI-PER\nBo\tB-PER\n#\tO\n,\tO\n\t\nin\tO\nRome\tB-LOC"),
        (
            "iob1.txt",
            "-DOCSTART- -X- O\n\nAnn N I-PER\nLee N I-PER\nBo N B-PER\n"
            "# N O\n, N O\n\n\nin N O\nRome N I-LOC\n",
        ),
        (
            "bioes.tsv",
            "\ufeffWord\tTag\r\nAnn\tB-PER\r\nLee\tE-PER\r\nBo\tS-PER\r\n"
            "#\tO\r\n,\to\r\n\r\n# id = 2\r\nin\tO\r\nRome\tS-LOC",
        ),
        ("a.csv", 'token,tag\nAnn,B-PER\nLee,I-PER\nBo,B-PER\n#,O\n",",O\n,\nin,O\nRome,B-LOC\n'),
        (
            "numbered.tsv",
            "1\tAnn\tB-PER\n2\tLee\tI-PER\n3\tBo\tB-PER\n4\t#\tO\n5\t,\tO\n\n1\tin\tO\n2\tRome\tB-LOC",
        ),
        (
            "ids.csv",
            "sentence_id,word,tag,x\n1,Ann,B-PER,O\n1,Lee,I-PER,O\n1,Bo,B-PER,O\n"
            '1,#,O,O\n1,",",O,O\n2,in,O,O\n2,Rome,B-LOC,O',
        ),
        ("pandas.csv", pd.DataFrame(WORDWISE).to_csv()),
        ("columns.json", json.dumps(WORDWISE)),
        ("a.json", json.dumps([{"text": text, "label": spans} for text, spans in TAGGED])),
        ("a.csv", written([(text, json.dumps(spans)) for text, spans in TAGGED], ("text", "entities"))),
        (
            "a.jsonl",
            '{"tokens": ["Ann", "Lee", "Bo", "#", ","], "ner_tags": ["B-PER", "I-PER", "B-PER", "O", "O"]}\n'
            '{"tokens": ["in", "Rome"], "ner_tags": ["O", "B-LOC"]}',
        ),
    ],
    ids=lambda value: value[:10],
)
def test_entities_read_the_same_from_tags_and_from_spans(read, name, content):
    assert read(name, content, "ner") == TAGGED


@pytest.mark.parametrize(
    ("task", "record", "message"),
    [
        ("ner", {"text": "a b", "entities": [[0, 9, "X"]]}, "not within the text"),
        ("ner", {"text": "a b", "entities": [[0, 3, "X"], [2, 3, "Y"]]}, "overlap"),
        (
            "ner",
            {"text": "😀 ab", "entities": [{"start": 3, "end": 4, "label": "X", "text": "a"}]},
            "not the entity",
        ),
        ("ner", {"tokens": ["a", "b"], "tags": ["O"]}, "2 words and 1 tags"),
        ("ner", {"tokens": ["a"], "tags": [3]}, "expected a tag"),
        ("choice", {"question": "q", "choices": ["x", "y"], "label": 2}, "names no choice"),
        ("choice", {"question": "q", "choices": ["x"], "label": 0}, "1 choices"),
        ("squad", {"question": "q", "context": "c", "answer": ""}, "label is missing"),
    ],
)
def test_a_bad_record_is_reported_with_its_row(task, record, message):
    with pytest.raises(bj.UsageError, match=f"row 1: .*{message}"):
        read_examples(task, [record])


@pytest.mark.parametrize("answers", [(1, "0.0"), ("B", "a"), ("1", "7")])
def test_choices_are_named_by_number_letter_or_text_as_the_whole_column_says(answers):
    records = [
        {"passage": "p", "question": "q", "option_a": a, "option_b": b, "option_c": "", "answers": answer}
        for (a, b), answer in zip([("a", 1), (7, 8)], answers, strict=True)
    ]
    found = [(example.texts, example.label) for example in read_examples("choice", records)]
    assert found == [(("p", "q a", "q 1"), 1), (("p", "q 7", "q 8"), 0)]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", ",text,source\n0,a,email\n1,b,review\n2,c,web\n", ["a", "b", "c"]),
        ("a.csv", "Review\nid,review\n1,a\n", ["a"]),
        ("a.csv", 'text\nThanks, comment\n""\n\nc\n', ["Thanks, comment", "", "", "c"]),
        (
            "a.csv",
            "text\ngood\nbad\nsorry, comment\nfine, ok\n",
            ["good", "bad", "sorry, comment", "fine, ok"],
        ),
        ("a.csv", "text\nsorry, comment\nfine, ok\n", "line 2 may be a header or a text"),
        ("a.csv", "feedback\ngood\nsorry, comment\nfine, ok\n", "line 3 may be a header or a text"),
        ("a.csv", "id,text\n,\n2,a\n\n,\n", ["", "a", ""]),
        ("a.txt", "id,text\n1,a\n2,b\n", ["a", "b"]),
        ("a.txt", "Export\nid;text\n1;a\n2;b\n", ["a", "b"]),
        ("a.txt", "a\nb\nsorry, comment\nfine, ok\n", ["a", "b", "sorry, comment", "fine, ok"]),
        ("a.txt", '{"text": "a"}\n{"text": "b"}\n', ["a", "b"]),
        ("a.json", '{"message": "ok", "hits": [{"text": "a"}, {"text": "b"}]}', ["a", "b"]),
        ("a.json", '{"message": "ok", "response": {"docs": [{"text": "a"}]}}', ["a"]),
        ("a.json", '{"text": "a", "replies": [{"text": "b"}]}', ["a"]),
        ("a.json", '{"body": "a", "comments": [{"body": "b"}]}', ["a"]),
        ("a.json", '{"text": "ok", "data": [{"text": "a"}]}', ["a"]),
        ("a.json", '{"x1": {"text": "a"}, "x2": {"text": "b"}}', ["a", "b"]),
        ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "records under train, test"),
        (
            "a.csv",
            'Title\nid,text\n1,"' + ("word " * 100_000 + "\n") * 40,
            "row 3: a quoted cell is not closed",
        ),
        ("a.csv", f"text\n{'a' * 200_000}\n", ["a" * 200_000]),
        ("a.csv", 'text,id\r\n"a\r\nb",1\r\n', ["a\r\nb"]),
        ("a.tsv", 'text\tid\n"a\nb"\t1\nc\n', ["a\nb", "c"]),
        ("a.txt", "text\tlabel\na\tpos\n", ["a"]),
        ("a.csv", "id,feedback,channel\n1,a,tweet\n2,b,web\n", "'id', 'feedback', 'channel'"),
        ("a.csv", "query,text\nNO_QUERY,a\n", "one text or a pair"),
        ("a.jsonl", '{"text": "a", "Text": "b"}', "more than one column"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_no_text_to_predict_on_is_dropped_or_taken_from_the_wrong_place(read, name, content, expected):
    if isinstance(expected, str):
        with pytest.raises(bj.UsageError, match=expected):
            read(name, content, labelled=False)
    else:
        assert [text for text, _ in read(name, content, labelled=False)] == expected


PUBLISHED = {
    "cola": {"glue/CoLA/train.tsv": 8551, "glue/CoLA/dev.tsv": 1043, "glue/CoLA/test.tsv": -1063},
    "sst2": {"glue/SST-2/train.tsv": 67_349, "glue/SST-2/dev.tsv": 872, "glue/SST-2/test.tsv": -1821},
    "mrpc": {"glue/MRPC/train.tsv": 3668, "glue/MRPC/dev.tsv": 408, "glue/MRPC/test.tsv": -1725},
    "stsb": {"glue/STS-B/train.tsv": 5749, "glue/STS-B/dev.tsv": 1500, "glue/STS-B/test.tsv": -1379},
    "rte": {"glue/RTE/train.tsv": 2490, "glue/RTE/dev.tsv": 277, "glue/RTE/test.tsv": -3000},
    "wnli": {"glue/WNLI/train.tsv": 635, "glue/WNLI/dev.tsv": 71, "glue/WNLI/test.tsv": -146},
    "qnli": {"glue/QNLI/train.tsv": 320, "glue/QNLI/dev.tsv": 5463},
    "qqp": {"glue/QQP/train.tsv": 20_496, "glue/QQP/dev.tsv": 3000},
    "mnli": {"glue/MNLI/train.tsv": 480, "glue/MNLI/dev_*.tsv": 10},
    "classify": {"ja/jnli-v1.3/valid-v1.3.json": 2434, "ja/jnli-v1.3/test-v1.3.json": 2508},
    "regress": {"ja/jsts-v1.3/train-v1.3.json": 12_451, "ja/jsts-v1.3/valid-v1.3.json": 1457},
    "squad": {
        "squad/dev-v1.1.json": 10_570,
        "squad/train-v1.1-subset.json": 11_877,
        "squad/dev-v2.0-half.json": 6078,
        "ja/jsquad-v1.3": 4442,
        "ja/jaquad/train": 6114,
        "ja/jaquad/dev": 1029,
    },
    "ner": {
        "ner/wnut17/wnut17train.conll": 3394,
        "ner/wnut17/emerging.dev.conll": 1009,
        "ner/wnut17/emerging.test.annotated": 1287,
        "ner/wikigold": 1696,
        "ner/ja-wikipedia": 5343,
    },
    "choice": {
        "swag/val-sample.csv": 91,
        "swag/test-sample.csv": -40,
        "swag/codah/train.tsv": 1665,
        "swag/codah/dev.tsv": 556,
        "swag/codah/test.tsv": 555,
        "ja/jcommonsenseqa-v1.3/train-v1.3.json": 8939,
        "ja/jcommonsenseqa-v1.3/valid-v1.3.json": 1119,
    },
}
"""A negative count is that of a file without labels."""


@pytest.mark.parametrize("task", PUBLISHED)
def test_public_sets_load_with_their_published_counts(real_data, task):
    found = {
        name: read_examples(task, real_data / name, count > 0) for name, count in PUBLISHED[task].items()
    }
    assert [len(examples) for examples in found.values()] == [
        abs(count) for count in PUBLISHED[task].values()
    ]
    if task == "squad":
        assert sum(not example.label for example in found["squad/dev-v2.0-half.json"]) == 3168
    if task == "ner":
        assert sum(len(example.label) for example in found["ner/ja-wikipedia"]) == 13_185
        assert sum(len(example.words) for example in found["ner/wikigold"]) == 39_007
    if task == "qqp":
        assert found["glue/QQP/dev.tsv"][90].texts[0] == 'What does "touché" mean?'
