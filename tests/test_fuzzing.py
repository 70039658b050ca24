"""Whatever is done to a file, each job that reads it either works or raises a TracemarkError."""

import json
import re
import shutil
import warnings
from contextlib import suppress
from functools import partial

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from tests.helpers import damage
from tests.helpers.bundles import sign
from tests.helpers.damage import Outcomes, mutated, mutated_json, mutated_table, overwritten, rounds
from tracemark import Converter, debugging
from tracemark.bundles import verify
from tracemark.formats.asset.container import open_asset
from tracemark.formats.asset.index import SegmentKind, encode_index
from tracemark.ir.text import parse_module, print_module
from tracemark.precision import Plan, Policy, Rule
from tracemark.runtime import Model
from tracemark.signatures import size_expressions
from tracemark.support.arrays import read_arrays

OPERATORS = ("+", "-", "*", "/", "//", "%", "**", "&", "|", "<<", "and", "or", "==", "<", "@")
INPUTS = (np.ones((4, 40), np.float32),)


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(40, 32)
        self.register_buffer("total", torch.zeros(32))

    def forward(self, x):
        y = self.layer(x[:2]).tanh()
        self.total.add_(y.sum(0))
        return torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))


@pytest.fixture(scope="module")
def converter():
    sizes = ({0: 2 * torch.export.Dim("pairs", min=2)},)
    return Converter().add_pytorch_module(Tally().requires_grad_(False), (torch.ones(6, 40),), dynamic_shapes=sizes)


@pytest.fixture(scope="module")
def whole(converter, tmp_path_factory):
    folder, program = tmp_path_factory.mktemp("whole"), converter.convert()
    program.save_asset(folder / "m.tmk")
    program.save_onnx(folder / "m.onnx")
    program.save_bundle(folder / "bundle")
    debugging.strip(folder / "m.tmk", folder / "bare.tmk")
    (folder / "m.ir").write_text(str(program))
    return folder


@pytest.fixture
def outcomes():
    with warnings.catch_warnings(action="ignore"):
        yield (outcomes := Outcomes())
    assert outcomes.read and outcomes.refused


def use(outcomes, path, original, symbols=None, inputs=INPUTS):
    """Every job that takes an artifact. There is no more to learn from one that cannot be opened."""
    scratch, given = path if symbols is None else symbols, {"symbols": symbols}
    jobs = [
        lambda: str(debugging.inspect(path, by="op", **given)),
        lambda: json.dumps(debugging.inspect(path, **given).to_json()),
        lambda: verify(path),
        lambda: Model.open(path, threads=1).run(*inputs),
        lambda: str(debugging.explain(path, "layer", **given)),
        lambda: str(debugging.diff(original, path, symbols=[symbols] if symbols else [])),
        lambda: debugging.report(path, scratch.with_suffix(".html"), **given),
        lambda: str(debugging.check_finite(path, inputs, threads=1, **given)),
        lambda: str(debugging.profile(path, inputs, runs=1, warmup=0, threads=1, **given)),
        lambda: str(debugging.compare(original, path, inputs, threads=1, **given)),
        lambda: debugging.strip(path, scratch.with_name("out"), symbols=scratch.with_name("out.symbols")),
    ]
    read = outcomes.read
    with outcomes.of(naming=str(scratch.parent)):
        debugging.inspect(path, **given)
    for job in jobs if outcomes.read > read else ():
        with outcomes.of():
            job()
    for made in scratch.parent.glob("out*"):
        shutil.rmtree(made) if made.is_dir() else made.unlink()


def test_an_assets_index(whole, tmp_path, outcomes):
    asset = open_asset(whole / "m.tmk")
    index = encode_index(asset.index)
    for chance in rounds(40):
        (tmp_path / "m.tmk").write_bytes(damage.signed_asset(mutated(chance, index), asset.data))
        use(outcomes, tmp_path / "m.tmk", whole / "m.tmk")


@pytest.mark.parametrize(
    ("kind", "change"), [(SegmentKind.GRAPH, overwritten), (SegmentKind.DEBUG_TABLE, mutated_table)]
)
def test_an_assets_segments(whole, tmp_path, outcomes, kind, change):
    for chance in rounds(8):
        damage.save_with_segment(whole / "m.tmk", tmp_path / "m.tmk", kind, partial(change, chance))
        use(outcomes, tmp_path / "m.tmk", whole / "m.tmk")


def test_a_symbol_file(whole, tmp_path, outcomes):
    table = (whole / "bare.tmk.symbols").read_bytes()
    for chance in rounds(20):
        (tmp_path / "m.symbols").write_bytes(chance.choice([mutated, mutated_table])(chance, table))
        use(outcomes, whole / "bare.tmk", whole / "m.tmk", symbols=tmp_path / "m.symbols")


def test_an_onnx_file(whole, tmp_path, outcomes):
    model = onnx.load(whole / "m.onnx")
    inputs, signature = (*INPUTS, np.zeros(32, np.float32)), model.metadata_props[-2]
    stored, text = model.SerializeToString(), signature.value
    for chance in rounds(16):
        signature.value = mutated_json(chance, text)
        (tmp_path / "m.onnx").write_bytes(chance.choice([model.SerializeToString(), mutated(chance, stored)]))
        use(outcomes, tmp_path / "m.onnx", whole / "m.onnx", inputs=inputs)


def test_an_onnx_file_from_another_exporter(whole, tmp_path, outcomes):
    model = onnx.load(whole / "m.onnx")
    del model.metadata_props[:]
    for line, node in enumerate(model.graph.node, 1):
        node.doc_string = f'File "net.py", line {line}, in forward'
    onnx.save(model, original := tmp_path / "original.onnx")
    stored = original.read_bytes()
    for chance in rounds(12):
        # The weights come after the nodes.
        (tmp_path / "m.onnx").write_bytes(mutated(chance, stored[:1500]) + stored[1500:])
        use(outcomes, tmp_path / "m.onnx", original, inputs=(*INPUTS, np.zeros(32, np.float32)))


def test_a_capture(whole, tmp_path, outcomes):
    debugging.capture(whole / "m.tmk", INPUTS, "layer").save(path := tmp_path / "kept.npz")
    arrays = dict(np.load(path))
    for chance in rounds(30):
        name, change = chance.choice([("tracemark.index", mutated_json), ("tracemark.records", mutated_table)])
        np.savez(path, **arrays | {name: np.frombuffer(change(chance, arrays[name].tobytes()), np.uint8)})
        with outcomes.of(naming="kept.npz"):
            str(debugging.Capture.load(path))


def test_a_manifest(whole, tmp_path, outcomes):
    bundle = shutil.copytree(whole / "bundle", tmp_path / "bundle")
    for chance in rounds(20):
        sign(bundle, mutated_json(chance, (whole / "bundle" / "manifest.json").read_bytes()))
        use(outcomes, bundle, whole / "bundle")


def test_a_plan(converter, tmp_path, outcomes):
    policy = Policy("fp16", [Rule("int8-static", module="layer")], samples=[INPUTS])
    converter.convert(precision=policy).precision_plan.save(path := tmp_path / "plan.json")
    text = path.read_bytes()
    for chance in rounds(40):
        path.write_bytes(chance.choice([mutated, mutated_json, mutated_json])(chance, text))
        with outcomes.of(naming="plan"):
            str(plan := Plan.load(path))
            converter.convert(precision=plan)


@pytest.mark.parametrize("heat", ["profile", "comparison"])
def test_a_saved_result(whole, tmp_path, outcomes, heat):
    asset = whole / "m.tmk"
    result = debugging.profile(asset, INPUTS) if heat == "profile" else debugging.compare(asset, asset, INPUTS)
    for chance in rounds(20):
        (tmp_path / "heat.json").write_bytes(mutated_json(chance, json.dumps(result.to_json())))
        with outcomes.of():
            debugging.report(asset, tmp_path / "page.html", **{heat: tmp_path / "heat.json"})


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays(tmp_path, outcomes, save):
    save(path := tmp_path / "x.npz", x=np.ones(2))
    stored = path.read_bytes()
    for chance in rounds(150):
        path.write_bytes(mutated(chance, stored))
        with outcomes.of(naming="x.npz"):
            read_arrays(path)


def test_ir_text(whole, outcomes):
    weights = {"layer.weight": torch.ones(32, 40), "layer.bias": torch.ones(32), "total": torch.ones(32)}
    tokens = re.findall(r"'[^']*'|\[[^][]*\]|\w+|.|\n", (whole / "m.ir").read_text())
    words = [at for at, token in enumerate(tokens) if len(token) > 1 or token.isalnum()]
    for chance in rounds(100):
        changed = list(tokens)
        odd = chance.choice([repr(chance.choice(damage.VALUES)), tokens[chance.choice(words)]])
        changed[chance.choice(words)] = odd
        with outcomes.of():
            print_module(parse_module("".join(changed), weights))


def test_size_expressions():
    def expression(chance, depth):
        if not depth or chance.random() < 0.2:
            return chance.choice(["n", "min", "0", "-1000000000", "0.5", "1e308", "True", "'a'", "n.real", "[n]"])
        operands = [expression(chance, depth - 1) for _ in range(chance.randrange(4))]
        if chance.random() < 0.5:
            return f"{chance.choice([*size_expressions.FUNCTIONS, 'exec'])}({', '.join(operands)})"
        return f"({f' {chance.choice(OPERATORS)} '.join(operands)})"

    values = []
    for chance in rounds(1500):
        with suppress(ValueError, ArithmeticError):
            tree = size_expressions.parse(expression(chance, 3))
            values.append(size_expressions.formula(tree)(dict.fromkeys(size_expressions.names_in(tree), 7)))
    assert {type(value) for value in values} == {int, float, bool}
