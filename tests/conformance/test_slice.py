"""A quick slice of the operator database. `make conformance` runs all of it."""

import re

import pytest
from torch.testing._internal.common_methods_invocations import op_db

from tests.conformance.judge import Setting, entry_name, judge
from tests.conformance.known import LEFT_OUT, PAGE, known, surprise

SLICE = [(entry, "float32") for entry in op_db[::20]] + [(entry, "int64") for entry in op_db[7::30]]


@pytest.mark.parametrize(("entry", "dtype"), SLICE, ids=[f"{entry_name(entry)}-{dtype}" for entry, dtype in SLICE])
def test_entry(entry, dtype):
    verdict, detail = judge(entry, Setting(dtype))
    assert surprise(entry_name(entry), dtype, verdict, Setting.engine) is None, detail
    if verdict in LEFT_OUT:
        pytest.skip(detail)
    assert verdict in ("pass", "refused"), detail


def test_the_page_agrees_with_the_list():
    rows = re.findall(r"^\| `(.+)` \| (.+) \|$", PAGE.read_text(), re.MULTILINE)
    assert {(name, dtype) for name, dtypes in rows for dtype in dtypes.split(", ")} == known("refused")
