import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tracemark import ArtifactError
from tracemark.debugging import (
    DebugInfoRecord,
    OperationRecord,
    Origin,
    Position,
    SourceLocation,
    parse_debug_infos,
    read_debug_infos,
)
from tracemark.debuginfo.records import metadata_entries, metadata_value
from tracemark.formats.debug_table import DebugTable, encode_debug_table

text, number = st.text(max_size=5), st.integers(0, 2**32 - 1)


def tuples(elements):
    return st.lists(elements, max_size=3).map(tuple)


locations = st.builds(SourceLocation, text, number, number, number, number, text)
origins = st.builds(Origin, text, text, text, text, tuples(locations), st.sampled_from(Position))
plain = st.recursive(
    st.none() | st.integers() | text, lambda inner: st.lists(inner) | st.dictionaries(text, inner), max_leaves=4
)
fields = st.tuples(
    text, text, tuples(text), tuples(origins), st.dictionaries(text, plain, max_size=2).map(metadata_entries)
)
operations = tuples(fields).map(lambda rows: tuple(OperationRecord(index, *row) for index, row in enumerate(rows)))


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.builds(DebugInfoRecord, text, operations), max_size=2))
def test_any_records_round_trip(records):
    assert parse_debug_infos(encode_debug_table(DebugTable(tuple(records)))) == records


def test_metadata_values_say_their_type():
    types = [metadata_value(value).value_type for value in (3, "a", [1], {"a": 1}, None, 0.5)]
    assert types == ["integer", "string", "array", "dictionary", "unit", "unknown"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a Tracemark debug table"),
        (lambda data: data[:4] + b"\x02" + data[5:], "format version 2"),
        (lambda data: data[:-5], "cut short"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "damaged"),
    ],
)
def test_damage_is_reported(damage, message):
    with pytest.raises(ArtifactError, match=message):
        parse_debug_infos(damage(encode_debug_table(DebugTable())))


def test_files_without_records_say_so(tmp_path):
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "empty", [], [])), tmp_path / "other.onnx")
    (tmp_path / "notes.txt").write_text("not a model")
    with pytest.raises(ArtifactError, match=r"other\.onnx has no Tracemark debug records"):
        read_debug_infos(tmp_path / "other.onnx")
    with pytest.raises(ArtifactError, match=r"notes\.txt is neither"):
        read_debug_infos(tmp_path / "notes.txt")
