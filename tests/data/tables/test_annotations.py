"""Labelled files as annotation tools and public sets write them."""

import json

import pytest

import bertjax as bj
from tests.helpers import read_examples

ANN = ("Ann lives", ((0, 3, "PER"),))
NOBODY = ("it rains", ())
SPAN = {"start": 0, "end": 3, "text": "Ann", "labels": ["PER"]}


def read(task, data, **settings):
    return [(*example.texts, example.label) for example in read_examples(task, data, **settings)]


def studio_task(text, *values, **more):
    annotations = [{"result": [{"value": result} for result in results], **more} for results in values]
    return {"id": 1, "data": {"text": text}, "annotations": annotations}


@pytest.mark.parametrize(
    "records",
    [
        [
            {
                "text": "Ann lives",
                "entities": [{"id": 1, "label": "PER", "start_offset": 0, "end_offset": 3}],
            },
            {"text": "it rains", "entities": []},
        ],
        [
            {"id": 1, "data": "Ann lives", "label": [[0, 3, "PER"]]},
            {"id": 2, "data": "it rains", "label": []},
        ],
        [
            {"text": "Ann lives", "label": [SPAN], "annotator": 1},
            {"text": "not done", "id": 2},
            {"text": "it rains", "annotator": 1},
        ],
        [
            studio_task("Ann lives", [SPAN], [SPAN]),
            studio_task("not done"),
            studio_task("skipped", [], was_cancelled=True),
            studio_task("it rains", []),
        ],
        [
            {"text": "Ann lives", "spans": [{"start": 0, "end": 3, "label": "PER"}], "answer": "accept"},
            {"text": "Bo lives", "spans": [{"start": 3, "end": 8, "label": "PER"}], "answer": "reject"},
            {"text": "junk", "answer": "ignore"},
            {"text": "it rains", "answer": "accept"},
        ],
        [{"tokens": ["Ann", "lives"], "tags": ["PER", "O"]}, {"tokens": ["it", "rains"], "tags": ["O", "O"]}],
    ],
    ids=["doccano", "older doccano", "label studio min", "label studio", "prodigy", "bare tags"],
)
def test_each_tools_entities_are_read(records, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(records))
    assert read("ner", tmp_path / "a.json") == [ANN, NOBODY]


@pytest.mark.parametrize(
    "records",
    [
        [{"text": "a", "label": ["good"]}, {"text": "not done", "label": []}],
        [studio_task("a", [{"choices": ["good"]}]), studio_task("not done")],
        [
            {"text": "a", "accept": ["good"], "answer": "accept"},
            {"text": "b", "accept": ["x"], "answer": "reject"},
        ],
    ],
    ids=["doccano", "label studio", "prodigy"],
)
def test_each_tools_classes_are_read_and_rows_without_a_gold_label_are_counted(records, messages):
    assert read("classify", records) == [("a", "good")]
    assert "Left out 1 rows of the data that have no gold label" in messages()


def test_annotators_who_disagree_give_no_label():
    with pytest.raises(bj.UsageError, match="row 1: its annotations disagree"):
        read("classify", [studio_task("a", [{"choices": ["good"]}], [{"choices": ["bad"]}])])


def test_an_answer_column_that_is_named_is_no_verdict():
    assert read("classify", [{"text": "a", "answer": "reject"}], label_column="answer") == [("a", "reject")]


@pytest.mark.parametrize(
    ("labels", "kept"),
    [
        ("yes no -", "yes no"),
        ("0 1 2 -1", "0 1 2"),
        ("-1 0 1", "-1 0 1"),
        ("+ 0 -", "+ 0 -"),
        ("-2 -1 0 1 2", None),
    ],
)
def test_a_mark_for_no_gold_label_is_no_class(labels, kept):
    records = [{"text": "a", "label": label} for label in labels.split()]
    assert [label for _, label in read("classify", records)] == (kept or labels).split()
    assert [label for _, label in read("classify", records, literal_labels=True)] == labels.split()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "2", "1,2", "2, 1", "3,0"], ["1", "2", "1 2", "2 1", "3 0"]),
        (["[1, 0]", "[0, 1]", "[1, 1]"], ["0", "1", "0 1"]),
        ([["a", "b"], ["b"], []], ["a b", "b", ""]),
        (["a#b", "a", "b"], ["a b", "a", "b"]),
        (["C#,F#", "C#", "F#"], ["C# F#", "C#", "F#"]),
        (["['joy' 'fear']", "['joy']", "[2 27]"], ["joy fear", "joy", "2 27"]),
        (["[0 1 1]", "[ True False False]"], ["1 2", "0"]),
    ],
)
def test_several_labels_in_a_cell_are_for_multilabel(cells, expected):
    records = [{"text": "a", "label": cell} for cell in cells]
    with pytest.raises(bj.UsageError, match="--task multilabel"):
        read("classify", records)
    assert [" ".join(label) for _, label in read("multilabel", records)] == expected


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        ("Ann\tPER\nlives\tO\n\nit\tO\nrains\tO\n", {}),
        ("Ann NNP B-NP B-PER\nlives VBZ B-VP O\n\nit PRP B-NP O\nrains VBZ B-VP O\n", {}),
        ("# id = 1\n1\tAnn\tB-PER\t-\tx\n2\tlives\tO\t-\t-\n\n1\tit\tO\t-\t-\n2\trains\tO\t-\t-\n", {}),
        ("Ann B-PER O\nlives O O\n\nit O O\nrains O O\n", {}),
        ("Ann B-PER B-LOC\nlives O O\n\nit O O\nrains O O\n", {"header": ["word", "tag", "_"]}),
        ("word outer inner\nAnn B-PER B-LOC\nlives O O\n\nit O O\nrains O O\n", {"label_column": "outer"}),
        ("word tag ner\nAnn NNP B-PER\nlives VBZ O\n\nit PRP O\nrains VBZ O\n", {}),
        ("Ann 1\nlives 0\n\nit 0\nrains 0\n", {"tags": ["O", "B-PER"]}),
        ("Ann NNP B-NP 1\nlives VBZ B-VP 0\n\nit PRP B-NP 0\nrains VBZ B-VP 0\n", {"tags": ["O", "B-PER"]}),
        ("bc/00 0 0 Ann N B-PER\nbc/00 0 1 lives V O\n\nbc/00 0 0 it N O\nbc/00 0 1 rains V O\n", {}),
        ("s1 Ann B-PER\ns1 lives O\ns2 it O\ns2 rains O\n", {}),
    ],
)
def test_conll_tags_are_found_in_any_column_and_form(tmp_path, content, settings):
    (tmp_path / "a.txt").write_text(content)
    assert read("ner", tmp_path / "a.txt", **settings) == [ANN, NOBODY]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1\tSV\tB-ORG\tO\n2\tRome\tI-ORG\tB-LOC\n3\twins\tO\tO\n", "columns 3 and 4.*--header _ word tag _"),
        ("Ann 1\nlives 0\n", "--tags O B-PER"),
        ("Ann PER_B\nLee PER_I\nlives O\n", "line 1: expected a word and then a tag"),
        ("Ann B-PER\nNew York\nlives O\n", "line 2: expected a word and then a tag"),
    ],
)
def test_tags_that_could_be_misread_get_a_message_with_the_way_out(tmp_path, content, message):
    (tmp_path / "a.txt").write_text(content)
    with pytest.raises(bj.UsageError, match=message):
        read("ner", tmp_path / "a.txt")


@pytest.mark.parametrize(
    ("task", "name", "content", "places"),
    [
        ("classify", "a.csv", "text,label\na,b,1\nok,1\n,0\nc,\n", ["row 2", "row 4", "row 5"]),
        (
            "regress",
            "a.jsonl",
            '{"text": "ok", "label": 1}\n{"text"\n{"text": "b", "label": "x"}',
            ["line 2", "line 3"],
        ),
        ("classify", "a.csv", 'text,label\n"x" said,1\nok,1\n,0\n', ["row 2", "row 4"]),
        (
            "multilabel",
            "a.tsv",
            "text\tlabels\nok\t[0, 1, 1]\nb\t[0, 1]\nc\t[1, 1, 0, 0]\n",
            ["row 3", "row 4"],
        ),
        ("ner", "a.conll", "a B-X\nb\nc\n\nok O\n\nd\n", ["line 2", "line 7"]),
        ("squad", "a.csv", "question,context,answer\nq,c,d\nok,c,c\nq,c,\n", ["row 2", "row 4"]),
        ("choice", "a.csv", "question,a,b,label\nq,x,y,7\nok,x,y,1\nq,x,,0\n", ["row 2", "row 4"]),
    ],
)
def test_all_bad_rows_are_reported_at_once_or_skipped(tmp_path, messages, task, name, content, places):
    (tmp_path / name).write_text(content)
    with pytest.raises(bj.UsageError, match=f"{len(places)} bad rows.*--skip-bad-rows") as error:
        read(task, tmp_path / name)
    assert all(f"{name}, {place}: " in str(error.value) for place in places)
    assert [example[0] for example in read(task, tmp_path / name, skip_bad_rows=True)] == ["ok"]
    assert f"left out {len(places)} bad rows" in messages()


def test_offsets_may_be_written_as_a_table_writes_numbers():
    rows = [{"text": "bada kile", "entities": [[start, end, "X"]]} for start, end in [(5, 9), (5.0, "9")]]
    plain, written = read_examples("ner", rows)
    assert written.label == plain.label
    with pytest.raises(bj.UsageError, match="needs a start"):
        read_examples("ner", [{"text": "bada kile", "entities": [[5.5, 9, "X"]]}])
