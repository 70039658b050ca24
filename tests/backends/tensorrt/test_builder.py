"""The builder alone, on graphs that Tracemark did not write."""

import pickle
import re
import sys

import pytest

from tests.helpers.engines import foreign, settings
from tracemark import ConversionError, TracemarkWarning, UsageError
from tracemark.backends.tensorrt.builder import build_engine, build_id_of
from tracemark.backends.tensorrt.graphs import check_precision, held_precisions
from tracemark.backends.tensorrt.profiles import Profile, resolve_profile
from tracemark.debuginfo.node_names import build_id_in
from tracemark.formats.debug_table import DebugTable
from tracemark.runtime.tensorrt.library import import_tensorrt
from tracemark.tensorrt import Settings

PRODUCT = "g (float[16, 16] x) => (float[16, 16] y) {y = MatMul(x, x)}"
GRAPHS = {
    "fp32": PRODUCT,
    "bf16": "g (float[4] x) => (float[4] y) {a = Cast<to = 16>(x) b = Neg(a) y = Cast<to = 1>(b)}",
    "fp16": """g (float[4] x, bool c) => (float[4] y) {y = If(c) <
        then_branch = t () => (float[4] u) {a = Cast<to = 10>(x) u = Cast<to = 1>(a)},
        else_branch = e () => (float[4] v) {v = Neg(x)}>}""",
    "fp8": """g (float[16, 16] x) => (float[16, 16] y) <float s = {0.5}> {
        q = QuantizeLinear<output_dtype = 17>(x, s) d = DequantizeLinear(q, s) y = MatMul(d, d)}""",
    "int8": """g (float[4] x) => (float[4] y) <float s = {0.5}, int8 z = {0}> {
        q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)}""",
}


def build(text, profiles=None, opset=21, **choices):
    part = foreign(text, opset)
    return build_engine(part, resolve_profile(part.signature, profiles), settings(**choices))


@pytest.mark.parametrize("wanted", ["fp32", "fp16", "bf16", "fp8", "int8", "int4"])
@pytest.mark.parametrize("actual", GRAPHS)
def test_a_precision_is_checked_against_inner_tensors(wanted, actual):
    held = held_precisions([foreign(GRAPHS[actual])])
    assert held == tuple(dict.fromkeys(["fp32", actual]))
    if wanted == actual:
        check_precision(wanted, held, "g")
    else:
        with pytest.raises(ConversionError, match=f"{wanted} cannot be honoured: g holds {' and '.join(held)} tensors"):
            check_precision(wanted, held, "g")


def test_the_builder_checks_the_precision():
    with pytest.raises(ConversionError, match="fp16 cannot be honoured"):
        build(PRODUCT, precision="fp16")


def test_dynamic_int8_is_refused_by_name():
    with pytest.raises(ConversionError, match=r"dynamic int8 cannot be honoured.*MatMulInteger"):
        build("g (uint8[4, 4] x) => (int32[4, 4] y) {y = MatMulInteger(x, x)}")


def test_float64_is_narrowed_only_on_request():
    graph = "g (float[4] x) => (float[4] y) {a = Cast<to = 11>(x) b = Exp(a) y = Cast<to = 1>(b)}"
    with pytest.raises(ConversionError, match="'to_a': TensorRT has no float64"):
        build(graph)
    assert build(graph, narrow_float64=True).settings["narrow_float64"] is True


def test_tf32_is_a_recorded_choice_that_reaches_the_plan():
    exact, rounded = build(PRODUCT), build(PRODUCT, tf32=True)
    assert (exact.settings["tf32"], rounded.settings["tf32"]) == (False, True)
    assert b" tf32=0" in exact.plan
    assert b" tf32=1" in rounded.plan
    assert build_id_in(exact.plan) == exact.symbols.build_id != rounded.symbols.build_id


def test_the_build_id_is_known_without_building():
    assert build_id_of(foreign(PRODUCT), Profile(), settings(), DebugTable()) == build(PRODUCT).symbols.build_id


def test_compute_capabilities():
    assert min(build(GRAPHS["fp8"], compute_capabilities=[]).settings["compute_capabilities"]) == 89
    with pytest.raises(UsageError, match="holds fp8, which needs compute capability 89, not 86"):
        build(GRAPHS["fp8"], compute_capabilities=[86, 89])
    with pytest.raises(UsageError, match=r"the compute capability 90; choose from: 75, 80.*package tensorrt"):
        build(PRODUCT, compute_capabilities=[90])


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ('b = BitShift<direction = "LEFT">(a, a)', "BitShift node 'to_b': there is neither an operator nor a plugin"),
        ("b, i = TopK(a, k)", "TopK node 'to_b': .*K exceeds the maximum value allowed"),
    ],
)
def test_an_error_names_its_node(node, reason):
    with pytest.raises(ConversionError, match=reason):
        build(f"g (int32[2, 5000] x) => (int32[] y) <int64[1] k = {{4000}}> {{a = Neg(x) {node} y = Abs(b)}}")


def test_a_node_that_the_builder_does_not_name_is_found_by_bisection():
    graph = """g (float[1, 1, 4, 4] x, float[1, 1, 2, 2] w) => (float[] y) {
        a = Exp(x) b = Neg(a) c = ConvTranspose<strides = [2, 2], dilations = [2, 2]>(b, w) d = Abs(c) y = Sqrt(d)}"""
    with pytest.raises(ConversionError) as failure:
        build(graph)
    assert re.findall(r"node '(\w+)'", str(failure.value)) == ["to_c"]
    assert str(pickle.loads(pickle.dumps(failure.value))) == str(failure.value)


def test_a_graph_too_malformed_to_search_gets_the_builders_reason():
    part = foreign("g (float[4] x) => (float[4] y) {a = nowhere.Twist(x) y = Abs(a)}")
    for node in part.proto.graph.node:
        node.name = ""
    with pytest.raises(ConversionError, match="cannot build g: there is neither an operator nor a plugin"):
        build_engine(part, Profile(), settings())


def test_a_crash_in_the_builder_is_an_error_at_its_node():
    nodes = "b = Attention(x, x, x, m) y = Abs(b)"
    graph = "g (float16[1, 2, 8, 16] x, bool[1, 1, 8, 8] m) => (float16[] y) {" + nodes + "}"
    with pytest.raises(ConversionError, match="'to_b': the builder ended with SIGSEGV"):
        build(graph, opset=23)


def test_a_profile_that_the_graph_cannot_run_is_announced():
    graph = "g (float[n] x) => (float[] y) <int64[2] s = {-1, 4}> {a = Exp(x) y = Reshape(a, s)}"
    with pytest.warns(TracemarkWarning, match="will not run at every shape.*'to_y'"):
        build(graph, {"n": (1, 4, 8)}, workspace=1 << 20)


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"precision": "fp12"}, "the precision 'fp12' is unknown"),
        ({"compute_capabilities": 89}, "a list of numbers"),
        ({"workspace": "4G"}, "number of bytes"),
        ({"tf32": "no"}, "True or False"),
    ],
)
def test_bad_settings(choice, message):
    with pytest.raises(UsageError, match=message):
        Settings(**choice)


def test_without_tensorrt_the_error_says_what_to_install(monkeypatch):
    for name in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(UsageError, match=r"install tensorrt-rtx cuda-bindings.*install tensorrt cuda-bindings"):
        import_tensorrt()
