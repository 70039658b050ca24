"""JSON that does not parse is refused with the cause."""

import pytest

from tracemark.support.json_files import parse_json


def test_a_file_cut_at_any_byte_is_called_cut_short():
    whole = '{"times": [-1.5e-05, 20], "known": true, "line": null,\n "name": "größe \\u00e9\\n"}'.encode()
    assert parse_json(whole)["name"] == "größe é\n"
    for length in range(1, len(whole)):
        with pytest.raises(ValueError, match="cut short"):
            parse_json(whole[:length])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"hello", "expecting value at line 1, column 1"),
        (b'{"a": 1} x', "extra data at line 1, column 10"),
        (b'{"a": tru}', "expecting value at line 1, column 7"),
        (b'{"a": 1\n "b": 2}', "expecting ',' delimiter at line 2, column 2"),
        (b'{"a": "gr\xf6\xdfe"}', "not UTF-8 text, at byte 9"),
    ],
)
def test_a_mistake_in_a_whole_file_is_located(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_json(text)
