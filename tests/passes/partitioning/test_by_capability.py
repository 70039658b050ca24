import pytest
import torch

from tests.helpers.parity import convert
from tests.helpers.parts import assert_parts_match, kinds_by_part, parsed, split
from tracemark import UsageError
from tracemark.debugging import read_debug_infos
from tracemark.partitioning import ByCapability

BRANCHES = """
    def main(x: float32[4]):
        a = exp(x)
        b = relu(a)
        c = neg(x)
        d = exp(c)
        e = abs(x)
        f = add(b, d)
        g = add(f, e)
        return {"y": g}
"""


def select(x):
    rows = (x * 2).relu()
    chosen = rows[rows.sum(1) > 1]
    return chosen.tanh() + 1


def reasons(program):
    return [one.reason for part in program.partition_report().parts.values() for one in part.fallbacks]


def test_ops_are_reordered_into_as_few_parts_as_can_be():
    assert kinds_by_part(split(BRANCHES, ByCapability(unsupported=["exp"]))) == {
        "main_1": ["neg"],
        "main_fallback": ["exp", "exp"],
        "main_2": ["relu", "abs", "add", "add"],
    }


def test_a_part_that_is_too_small_falls_back_too():
    program = split(BRANCHES, ByCapability(unsupported=["exp"], min_ops=2))
    assert kinds_by_part(program) == {"main_fallback": ["exp", "neg", "exp"], "main_1": ["relu", "abs", "add", "add"]}
    assert "its part would have had fewer than 2 ops" in reasons(program)


def test_a_model_that_the_target_runs_stays_whole():
    assert list(kinds_by_part(split(BRANCHES, ByCapability("tensorrt")))) == ["main"]


def test_a_fallback_stays_one_when_it_is_partitioned_again():
    program = split(BRANCHES, ByCapability(unsupported=["exp"]), ByCapability("tensorrt"))
    assert reasons(program) == ["exp was ruled out"] * 2


def test_legality_is_judged_after_decomposition():
    text = """
        def main(q: float32[1, 2, 3, 4], wide: float64[1, 1, 3]):
            a = attention(q, q, q, scale=0.5, causal=False, zero_blind_rows=False)
            b = neg(a)
            c = conv(wide, wide, strides=[1], before=[0], after=[0], dilations=[1], groups=1)
            return {"b": b, "c": c}
    """
    program = split(text, ByCapability(unsupported=["softmax"]))
    assert sorted(kinds_by_part(program).values()) == [["attention", "conv"], ["neg"]]
    first, second = reasons(program)
    assert first == "it needs softmax: softmax was ruled out"
    assert second.startswith("the target standard has no conv kernel for float64")


def test_work_on_weights_does_not_fall_back():
    text = """
        def main(x: float32[2, 64]):
            w = constant(value=weight(float32[64, 64], "w"))
            e = exp(w)
            y = matmul(x, e)
            return {"y": y}
    """
    assert not reasons(split(text, ByCapability(unsupported=["exp"]), weights={"w": torch.randn(64, 64)}))


def test_a_function_may_give_its_own_reason():
    program = split(BRANCHES, ByCapability(unsupported=lambda op: op.kind == "neg" and "too \x1b[0m negative"))
    assert "<ir>:5 (ir): too \\x1b[0m negative" in str(program.partition_report())


def test_a_function_sees_plain_data():
    seen = []
    text = "def main(x: float32[2]):\n    y = cast(x, dtype=int64)\n    return {'y': y}"
    parsed(text).partition(ByCapability(unsupported=seen.append))
    op = seen[0]
    assert (op.kind, op["dtype"], op.inputs[0].shape, op.outputs[0].dtype) == ("cast", "int64", (2,), "int64")
    assert [origin.fx_node for origin in op.origins] == ["y"]


def test_the_dry_run_and_the_records_say_what_fell_back(tmp_path):
    whole = convert(select, (torch.randn(4, 3),), [(0,)])
    program = whole.partition(ByCapability("tensorrt"))
    report = str(program.partition_report())
    assert report.startswith("main: main_1 -> main_fallback -> main_2\n")
    assert f"test_by_capability.py:{select.__code__.co_firstlineno + 2}:14 (aten.index.Tensor): TensorRT" in report
    assert_parts_match(program, select, (torch.randn(9, 3),))
    program.save_onnx(tmp_path / "part.onnx", entrypoint_name="main_fallback")
    (nonzero,) = [op for op in read_debug_infos(tmp_path / "part.onnx")[0].operations if op.kind == "NonZero"]
    assert nonzero.metadata("partition") == "main_fallback"
    assert "depends on the data" in nonzero.metadata("fallback")
    assert reasons(whole.partition(ByCapability(unsupported=["aten.tanh"]))) == ["aten.tanh was ruled out"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "abacus"}, "the target 'abacus' is unknown"),
        ({"target": ["exp"]}, "target takes a name"),
        ({"unsupported": "exp"}, "takes a list"),
        ({"unsupported": ["NonZero"]}, "did you mean 'nonzero'"),
        ({"min_ops": 0}, "positive int"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        parsed(BRANCHES).partition(ByCapability(**options))
