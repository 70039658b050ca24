import numpy as np
import onnxruntime
import pytest
import torch

from tests.helpers.parity import arrays, assert_same
from tests.helpers.parts import inputs_by_part, kinds_by_part, loaded, parsed, run_files, run_route, split
from tracemark import ExecutionError, InputError, UsageError
from tracemark.errors import IRError
from tracemark.ir import interpreter
from tracemark.ir.text import parse_module, print_module
from tracemark.partitioning import ByCapability, ByCut
from tracemark.passes.partitioning.sizes import sizes_by_step

CHAIN = """
    @size("n", 0, inf)
    def main(x: float32[n, 2], unused: int64[3]):
        a = relu(x)
        b = exp(a)
        c = add(b, a)
        return {"y": c}
"""


def after(*values):
    return ByCut(values=values)


def test_parts_take_only_what_they_read_and_the_original_is_unchanged():
    whole = parsed(CHAIN)
    before = str(whole)
    program = whole.partition(after("a"))
    assert inputs_by_part(program) == {"main_1": ["x: float32[n, 2]"], "main_2": ["main_1_output: float32[n, 2]"]}
    assert [spec.name for spec in loaded(program).inputs] == ["x", "unused"]
    assert program.entrypoint_names == ("main",)
    assert (str(whole), whole.pass_timings) == (before, ())


def test_strategies_compose_in_one_call_or_several():
    once = split(CHAIN, after("b"), ByCapability(unsupported=["exp"]))
    assert kinds_by_part(once) == {"main_1_1": ["relu"], "main_1_fallback": ["exp"], "main_2": ["add"]}
    twice = parsed(CHAIN).partition(after("b")).partition(ByCapability(unsupported=["exp"]))
    assert twice.partition_report() == once.partition_report()


def test_every_op_notes_its_part_and_the_text_parses_back():
    program = split(CHAIN, ByCapability(unsupported=["exp"]))
    module = parse_module(str(program))
    assert (module.routes, print_module(module)) == (program._module.routes, str(program))
    for name, part in module.entry_points.items():
        assert {dict(op.notes)["partition"] for op in part.graph} == {name}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("step('main_1'", "step('main_9'", "no part 'main_9' has"),
        ("['x'], ['main_1_output']", "['x'], ['other']", "nothing before it gives that as 'main_1_output'"),
        ("['x'], ['main_1_output']", "['x'], ['x']", "'x' is given twice"),
        ("['x'], ['main_1_output']", "['unused'], ['main_1_output']", "nothing before it gives that as 'unused'"),
        ("['x'], ['main_1_output']", "[], ['main_1_output']", "no part 'main_1' has 0 inputs"),
    ],
)
def test_the_verifier_checks_the_wiring(old, new, message):
    with pytest.raises(IRError, match=message):
        parse_module(str(split(CHAIN, after("a"))).replace(old, new))


def test_parts_and_tensors_can_be_renamed():
    program = split(CHAIN, after("a"), names={"main_1": "trunk", "main_2": "head", "main_1_output": "features"})
    assert inputs_by_part(program) == {"trunk": ["x: float32[n, 2]"], "head": ["features: float32[n, 2]"]}
    assert list(program.partition(names={"trunk": "head", "head": "trunk"}).partition_report().parts) == [
        "head",
        "trunk",
    ]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"x": "z"}, "'x', which is no part and no tensor between parts; there are: main_1, main_2, main_1_output"),
        ({"main_1": "main_2"}, "'main_2' is in use"),
        ({"main_1_output": "y"}, "'y' is in use"),
        ({"main_1": "../up"}, "a name is made of"),
        (["main_1"], "takes a mapping"),
    ],
)
def test_bad_names_are_refused(names, message):
    with pytest.raises(UsageError, match=message):
        parsed(CHAIN).partition(after("a"), names=names)


@pytest.mark.parametrize("strategies", [(), ("encoder",), ([after("a")],), (ByCut,)])
def test_only_strategies_are_taken(strategies):
    with pytest.raises(UsageError, match="takes strategies"):
        parsed(CHAIN).partition(*strategies)


def test_weights_and_work_on_sizes_are_copied_but_random_numbers_are_sent():
    text = """
        @size("n", 0, inf)
        def main(x: float32[n]):
            w = constant(value=tensor(float32[1], [3.0]))
            steps = range(start=0, step=1, length=n)
            ramp = cast(steps, dtype=float32)
            scaled = mul(ramp, w)
            noise = random_uniform(shape=[n], dtype=float32)
            a = add(x, scaled)
            b = add(a, noise)
            c = sub(b, noise)
            d = sub(c, scaled)
            return {"y": d}
    """
    program = parsed(text).partition(after("b"))
    assert kinds_by_part(program) == {
        "main_1": ["range", "cast", "mul", "random_uniform", "add", "add"],
        "main_2": ["range", "cast", "mul", "sub", "sub"],
    }
    x = np.arange(5, dtype=np.float32)
    np.testing.assert_allclose(loaded(program).run(x)["y"], x, atol=1e-5)


def test_a_region_moves_whole_with_what_it_captures():
    text = """
        @size("n", 0, inf)
        def main(x: float32[n], flag: bool[()]):
            a = relu(x)
            b = neg(a)
            def taken():
                inner = exp(a)
                return [inner]
            def otherwise():
                return [b]
            c = cond(flag, regions=[taken, otherwise], types=[float32[n]], binds=[])
            return {"y": c}
    """
    program = split(text, ByCapability(unsupported=["exp"]))
    assert kinds_by_part(program) == {"main_1": ["relu", "neg"], "main_fallback": ["cond"]}
    (cause,) = program.partition_report().parts["main_fallback"].fallbacks
    assert cause.origin.fx_node == "inner"


def test_an_output_may_be_an_input_a_constant_or_repeated():
    text = """
        def main(x: float32[2], z: float32[2]):
            one = constant(value=tensor(float32[2], [1.0, 2.0]))
            a = add(x, one)
            b = exp(a)
            return {"same": z, "fixed": one, "a": a, "again": a, "b": b}
    """
    program, x = split(text, after("a")), torch.zeros(2)
    want = arrays([x + 5, torch.tensor([1.0, 2.0]), *[torch.tensor([1.0, 2.0])] * 2, torch.tensor([1.0, 2.0]).exp()])
    assert_same(run_files(program, [x, x + 5], traced=False), want)


def test_a_part_that_only_checks_still_runs():
    text = """
        def main(x: float32[()]):
            fine = less(x, 5)
            require(fine, message="too large")
            y = neg(x)
            return {"y": y}
    """
    program = split(text, ByCapability(unsupported=["less", "require"]))
    assert sorted(kinds_by_part(program).values()) == [["less", "require"], ["neg"]]
    assert loaded(program).run(1.0)["y"] == -1
    with pytest.raises(ExecutionError, match="too large"):
        loaded(program).run(7.0)


def test_state_and_written_inputs_cross_boundaries():
    text = """
        state("total", tensor(float32[2], [1.0, 1.0]))
        def main(x: float32[2], total: float32[2]):
            a = add(x, total)
            b = mul(a, 2)
            c = neg(b)
            return {"y": a, "x_new": updates("x", c), "total_new": updates("total", b)}
    """
    model, x = loaded(split(text, after("a", "b"))), np.ones(2, np.float32)
    assert model.run(x)["y"].tolist() == [2, 2]
    assert (x.tolist(), model.state["total"].tolist()) == ([-4, -4], [4, 4])
    assert model.run(x)["y"].tolist() == [0, 0]


def test_conditions_go_with_the_parts_that_can_check_them():
    text = """
        @size("n", 0, inf)
        @size("m", 0, inf)
        @condition("n <= m", "it must fit")
        @condition("m != 9", "it is unlucky")
        def main(x: float32[n], z: float32[m]):
            a = relu(x)
            b = exp(z)
            return {"a": a, "b": b}
    """
    program = split(text, after("a"))
    parts = program._module.entry_points.values()
    assert [[one.expression for one in part.conditions] for part in parts] == [[], ["n <= m", "m != 9"]]
    assert inputs_by_part(program)["main_2"] == ["z: float32[m]", "n: int64[]"]
    with pytest.raises(InputError, match="it must fit"):
        loaded(program).run([1.0, 2.0], [1.0])


@pytest.mark.parametrize("strategies", [[after("a")], [after("a"), after("b")]], ids=["once", "twice"])
@pytest.mark.parametrize("unread", ["z: float32[m]", "z: int64[()]"])
def test_plain_onnx_runtime_checks_a_condition_on_sizes_that_no_part_reads(tmp_path, strategies, unread):
    is_number = "int64" in unread
    text = f"""
        @size("n", 0, inf)
        @size("m", 0, inf)
        @condition("n <= m", "it must fit")
        def main(x: float32[n], {unread}):
            {"given = bind_size(z, binds=[m])" * is_number}
            a = reduce_sum(x, axes=[0])
            b = exp(a)
            c = neg(b)
            return {{"c": c}}
    """
    program = parsed(text).partition(*strategies)
    program.save_bundle(tmp_path / "out")

    def run(part, given):
        session = onnxruntime.InferenceSession(tmp_path / "out" / f"{part.name}.onnx")
        return session.run(None, dict(zip(part.input_names, given, strict=True)))

    z = np.array(2) if is_number else np.zeros(2, np.float32)
    assert run_route(program._module, "main", [np.zeros(2, np.float32), z], run)[0].tolist() == [-1]
    assert loaded(program).run(np.zeros(2, np.float32), z)["c"].tolist() == [-1]
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run_route(program._module, "main", [np.zeros(3, np.float32), z], run)


SIZES = """
    @size("p", 0, inf)
    @size("q", 1, inf)
    def main(x: float32[p, q], z: float32[q]):
        a = {first}
        b = {second}
        return {{"y": b}}
"""
FLAT = "reshape(x, shape=[p*q])"
JOINED = "pad(z, 0.0, before=[p], after=[0])"
HALF = "slice(x, axis=0, start=0, stop=p // 2, step=1)"


@pytest.mark.parametrize(
    ("first", "second", "inputs"),
    [
        ("relu(x)", "expand(a, shape=[p, p, q])", ["float32[p, q]"]),
        ("relu(z)", "expand(a, shape=[p, q])", ["float32[p, q]", "float32[q]"]),
        ("reduce_sum(x, axes=[0])", "expand(a, shape=[p, q])", ["float32[1, q]", "int64[]"]),
        (FLAT, "expand(a, shape=[2*p*q + 1, p*q])", ["float32[p_times_q]"]),
        (FLAT, "reshape(a, shape=[q, p])", ["float32[p_times_q]", "int64[]", "int64[]"]),
        (FLAT, "concat(a, z, axis=0)", ["float32[q]", "float32[p_times_q]"]),
        (JOINED, "slice(a, axis=0, start=1, stop=p + q, step=2)", ["float32[p_plus_q]"]),
        (JOINED, "slice(a, axis=0, start=0, stop=p, step=1)", ["float32[p_plus_q]", "int64[]"]),
        (HALF, "reshape(a, shape=[(p // 2) * q])", ["float32[p_over_2, q]"]),
        (HALF, "expand(a, shape=[p, p // 2, q])", ["float32[p_over_2, q]", "int64[]"]),
    ],
)
def test_a_size_is_read_from_an_axis_or_else_crosses_as_a_number(first, second, inputs):
    text = SIZES.format(first=first, second=second)
    program = split(text, after("a"))
    assert [one.partition(": ")[2] for one in inputs_by_part(program)["main_2"]] == inputs
    given = [torch.randn(5, 2), torch.randn(2)]
    want = interpreter.run(parse_module(text).graphs()[0], given)
    assert_same(run_files(program, given, traced=False), arrays(want))


@pytest.mark.parametrize("first", [FLAT, JOINED])
def test_a_size_is_solved_from_a_compound_axis_and_a_known_size(first):
    text = SIZES.format(first=first, second="concat(a, z, axis=0)").replace(
        "return {", "c = expand(z, shape=[p, q])\n        return {'c': c, "
    )
    program = split(text, after("a"))
    assert "int64" not in str(inputs_by_part(program))
    assert loaded(program).run(np.ones((0, 2), np.float32), [1, 2])["c"].shape == (0, 2)


def test_a_parts_sizes_can_be_traced_to_the_callers():
    module = split(SIZES.format(first=FLAT, second="reshape(a, shape=[q, p])"), after("a"))._module
    sizes = sizes_by_step(module, module.routes["main"])[1]
    assert {name: str(size) for name, size in sizes.items()} == {"p_times_q": "p*q", "p": "p", "q": "q"}


def test_sizes_that_depend_on_data_cross_too():
    text = """
        @size("found", 0, inf)
        @size("count", 0, inf)
        def main(x: bool[6], z: float32[1]):
            where_true = nonzero(x, binds=[found])
            ones = cast(x, dtype=int64)
            total = reduce_sum(ones, axes=[0])
            number = reshape(total, shape=[])
            bound = bind_size(number, binds=[count])
            a = exp(z)
            b = expand(a, shape=[found, count])
            return {"y": b}
    """
    program = split(text, after("where_true", "number"))
    assert inputs_by_part(program)["main_3"] == ["z: float32[1]", "main_2_output: int64[]", "found: int64[]"]
    (y,) = run_files(program, [torch.arange(6) > 2, torch.zeros(1)], traced=False)
    assert y.tolist() == [[1] * 3] * 3
