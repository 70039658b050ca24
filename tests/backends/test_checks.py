"""The checks in a bare ONNX file: which sizes they accept, and what plain ONNX Runtime says when one fails."""

import json
from contextlib import suppress
from itertools import product

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch

from tests.helpers.parity import convert, onnx_session, run_onnx
from tracemark.backends.compile import compile_for
from tracemark.backends.targets.onnx import onnx_target
from tracemark.backends.writers.onnx import write_onnx
from tracemark.debugging import explain, strip
from tracemark.ir.text import parse_module
from tracemark.signatures import size_expressions

pytestmark = pytest.mark.filterwarnings("ignore:the converted model does not take every size")

# Each has the range of `h`, conditions as exports give them, and the number of checks that they take.
CONDITIONS = [
    ((0, "inf"), ["h >= 4", "h // 4 > 1", "1 + (-1 + w) // 2 >= 2", "h // 4 * w != w"], 1),
    ((8, "inf"), ["w >= 2", "h == 1 or b % (b * (1 + h // 4 * w)) != 0", "w * b % (b * (h // 4) * w) != 0"], 2),
    ((0, "inf"), ["w > 1", "max(1, w // 2) < max(1, w // 2) * max(1, h // 2)"], 1),
    ((3, 9), ["h <= 7", "h % 2 == 0", "min(h, 9) == h", "h != 1"], 3),
    ((0, 9), ["min(h, 9) == h"], 1),
    ((0, "inf"), ["h != 5", "w != 0"], 2),
    ((0, "inf"), ["h + -1 * w + b <= 0", "b * w != 6"], 2),
    ((4, "inf"), ["h == 1 or w == 2 or b == 2", "h / 3 < w"], 3),
    ((0, "inf"), ["h > 2 and h < 9", "w < 3 or w > 5"], 3),
    ((4, "inf"), ["w >= 2", "h // 4 * (w // 2) != w // 2", "h // 4 % (h // 4 * (w // 2)) != 0"], 1),
]


def holds(expression, sizes):
    with suppress(ZeroDivisionError):
        return size_expressions.formula(size_expressions.parse(expression))(sizes)
    return False


def error_of(session, *inputs):
    try:
        run_onnx(session, inputs)
    except Exception as error:
        return str(error)
    return None


@pytest.mark.parametrize(("ends", "conditions", "checks"), CONDITIONS)
def test_few_checks_accept_exactly_the_sizes_that_meet_every_condition(ends, conditions, checks, tmp_path):
    header = [f'@size("b")\n@size("h", {ends[0]}, {ends[1]})\n@size("w")']
    header += [f'@condition("{one}", "it matters")' for one in conditions]
    module = parse_module("\n".join([*header, 'def main(x: float32[b, h, w]):\n    return {"y": x}']))
    write_onnx(compile_for(module, onnx_target("standard", 20)), "main", tmp_path / "m.onnx", external_data=False)
    assert [node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node].count("Reshape") == checks
    session = onnx_session(tmp_path / "m.onnx")
    for b, h, w in product(range(3), range(13), range(8)):
        is_valid = ends[0] <= h <= float(ends[1]) and all(holds(one, {"b": b, "h": h, "w": w}) for one in conditions)
        assert (error_of(session, np.zeros((b, h, w), np.float32)) is None) == is_valid, (b, h, w)


def head(x, y):
    torch._assert_async(x.sum() > 0, "the 'secret' sum\n\\ must be \"positive\" [or else]")
    return x[:3] * 2, x + y


ONES = np.ones(4, np.float32)


@pytest.fixture(scope="module")
def program():
    return convert(head, (torch.ones(5), torch.ones(5)), [(0,), (0,)])


def test_onnx_runtime_says_what_was_expected(program, tmp_path):
    program.save_onnx(path := tmp_path / "m.onnx")
    session = onnx_session(path)
    assert error_of(session, ONES, ONES) is None
    error = error_of(session, ONES[:2], ONES[:2])
    assert "expected args_0_dim0 >= 3 [" in error
    assert "test_checks.py:" in error
    assert "expected the inputs to agree on args_0_dim0" in error_of(session, ONES, ONES[:1])
    error = error_of(session, -ONES, ONES)
    assert "a check failed [the secret sum must be positive or else]" in error
    for query in (error, error.split("'")[1], error.split("'")[1].partition(":")[0]):
        (failed,) = explain(path, query).operations
        assert "'secret'" in failed.metadata("requirement")


def test_a_message_does_not_break_a_profile(program, tmp_path):
    program.save_onnx(tmp_path / "m.onnx")
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = ort.InferenceSession(tmp_path / "m.onnx", options)
    run_onnx(session, [ONES, ONES])
    with open(session.end_profiling(), encoding="utf-8") as events:
        assert any("secret" in event["name"] for event in json.load(events))


@pytest.mark.parametrize("is_stripped", [False, True])
def test_without_records_a_check_quotes_nothing_of_the_source(program, is_stripped, tmp_path):
    program.save_onnx(path := tmp_path / "m.onnx", debug="locations" if is_stripped else "none")
    if is_stripped:
        strip(path, symbols=tmp_path / "m.symbols")
    assert not [word for word in (b"secret", b"test_checks") if word in path.read_bytes()]
    session = onnx_session(path)
    assert "expected args_0_dim0 >= 3'" in error_of(session, ONES[:2], ONES[:2])
    error = error_of(session, -ONES, ONES)
    assert "a check failed'" in error
    if is_stripped:
        (failed,) = explain(path, error, symbols=tmp_path / "m.symbols").operations
        assert "'secret'" in failed.metadata("requirement")


@pytest.mark.parametrize(
    ("axis", "length"), [("(h + 3) // 4", lambda h: (h + 3) // 4), ("h + 1", lambda h: h + 1), ("h", int)]
)
def test_an_axis_must_agree_with_the_input_that_gives_its_size(axis, length, tmp_path):
    text = f"""@size("h")
def main(x: float32[{axis}], height: int64[()]):
    t0 = bind_size(height, binds=[h])
    t1 = size(value=h)
    return {{"y": x, "n": t1}}"""
    write_onnx(compile_for(parse_module(text), onnx_target("standard", 20)), "main", tmp_path / "m.onnx", False)
    session = onnx_session(tmp_path / "m.onnx")
    for h, given in product(range(1, 10), range(1, 4)):
        assert (error_of(session, np.zeros(given, np.float32), np.array(h)) is None) == (given == length(h)), (h, given)
