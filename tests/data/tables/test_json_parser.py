import io
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bertjax as bj
from bertjax.data.tables import json_parser
from bertjax.data.tables.json_parser import DocumentReader
from tests.helpers import read_examples

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(values), st.integers(1, 40), st.sampled_from([None, 2]))
def test_a_list_read_in_blocks_of_any_size_is_what_json_loads_gives(items, block, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_parser, "BLOCK", block)
        assert list(DocumentReader("a", io.StringIO(json.dumps(items, indent=indent))).items()) == items


def test_a_fault_far_into_a_list_is_reported_at_its_line(monkeypatch):
    monkeypatch.setattr(json_parser, "BLOCK", 64)
    with pytest.raises(bj.UsageError, match="line 502: not valid JSON"):
        list(DocumentReader("a", io.StringIO("[\n" + '{"a": 1},\n' * 500 + "{oops}\n]")).items())


def test_a_long_list_takes_no_more_memory_than_a_short_one():
    stream = io.StringIO("[" + ",".join(['{"text": "%s"}' % ("a" * 400)] * 50_000) + "]")
    tracemalloc.start()
    count = sum(1 for _ in DocumentReader("a", stream).items())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 50_000 and peak < 6 * json_parser.BLOCK


@pytest.mark.parametrize("form", ['{"data": [%s{}]}', "[[%s{}]]", '{"text": "a"}\n{"text": [%s{}]}'])
def test_a_piece_of_too_many_values_is_refused_before_it_is_parsed(tmp_path, form):
    (tmp_path / "a.json").write_text(form % ("{}," * json_parser.MAX_JSON_VALUES))
    with pytest.raises(bj.UsageError, match="8,388,608 values"):
        read_examples("classify", tmp_path / "a.json", labelled=False)


def test_records_of_fifty_thousand_keys_are_read():
    record = {f"key{n}": n for n in range(50_000)} | {"text": "a"}
    assert len(read_examples("classify", [record, record], labelled=False)) == 2
