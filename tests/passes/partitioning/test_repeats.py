"""Work that is done several times gets one part."""

import os
import random

import pytest
import torch
from torch import nn

from tests.helpers.denoising import TIMESTEPS, WIDTH, Sampler, converter, in_float64, noise
from tests.helpers.parity import arrays, assert_same, convert
from tests.helpers.parts import assert_parts_match, kinds_by_part, loaded, parsed, run_route, split
from tests.helpers.planting import line_at
from tracemark import debugging
from tracemark.partitioning import ByCapability, ByCut, BySize
from tracemark.runtime import Model

LOOPS = int(os.environ.get("TRACEMARK_RANDOM_PROGRAMS", "8"))


def steps(program, name="main"):
    return program.partition_report().entry_points[name]


def assert_no_weight_is_held_twice(program):
    report = program.partition_report()
    assert sum(part.weight_bytes for part in report.parts.values()) == report.weight_bytes


@pytest.fixture(scope="module")
def sampler():
    model = Sampler()
    return model, converter(model).convert().partition(ByCut("unet"))


def test_a_denoiser_is_one_part_although_its_timestep_changes(sampler):
    model, program = sampler
    assert steps(program).count("unet") == len(TIMESTEPS)
    # The projection of the text is the same in every step, and is computed once, outside.
    assert kinds_by_part(program)["unet"].count("linear") == 3
    assert_no_weight_is_held_twice(program)
    assert_parts_match(program, model, noise(5))


@pytest.mark.parametrize("precision", [None, "fp16", "int4"])
def test_a_loop_around_a_fallback_is_parted_from_what_comes_before_and_after(precision):
    model = Sampler(in_float64)
    whole = converter(model).convert(precision=precision, check=False)
    program = whole.partition(ByCapability("tensorrt"))
    assert sum("fallback" in name for name in steps(program)) == len(TIMESTEPS)
    assert_no_weight_is_held_twice(program)
    inputs = noise(3)
    assert_same(list(loaded(program).run(*inputs).values()), list(loaded(whole).run(*inputs).values()), atol=2e-2)


def test_a_part_that_several_steps_run_can_be_cut_again_and_renamed(sampler):
    model, program = sampler
    again = program.partition(ByCut({"last": "unet.up"}), BySize(3 * 4 * WIDTH**2), names={"last": "up"})
    assert steps(again).count("up") == len(TIMESTEPS)
    assert_no_weight_is_held_twice(again)
    assert_parts_match(again, model, noise(5))


def test_noise_is_drawn_anew_in_each_step_and_the_layers_are_still_shared():
    program = converter(Sampler(lambda x: in_float64(x + torch.randn_like(x)))).convert(check=False)
    program = program.partition(ByCapability(unsupported=["tanh"]))
    drawing = [name for name, kinds in kinds_by_part(program).items() if "random" in str(kinds)]
    assert [steps(program).count(name) for name in drawing] == [1] * len(TIMESTEPS)
    assert_no_weight_is_held_twice(program)


def test_layers_with_weights_of_their_own_stay_apart():
    model = nn.Sequential(nn.LayerNorm(8), nn.LayerNorm(8), nn.PReLU(init=0.1), nn.PReLU(init=0.2))
    nn.init.normal_(model[0].weight)
    program = convert(model, (torch.randn(2, 8),)).partition(ByCut({f"layer{n}": str(n) for n in range(4)}))
    assert steps(program) == ("layer0", "layer1", "layer2", "layer3")


def test_parts_with_other_conditions_stay_apart():
    entry = "@size('n', 0, 9)\n{}def {}(x: float32[n]):\n    y = exp(x)\n    return {{'y': y}}\n"
    text = entry.format("", "a") + entry.format('@condition("n != 7", "it is odd")\n', "b") + entry.format("", "c")
    assert split(text, BySize(1)).partition_report().entry_points == {"a": ("a",), "b": ("b",), "c": ("a",)}


def test_sizes_that_are_found_in_data_keep_their_parts():
    def model(x):
        for _ in range(2):
            x = x[x > 0].cos()
        return x

    program = convert(model, (torch.randn(9),), [(0,)]).partition(ByCapability("tensorrt"))
    assert sum("nonzero" in kinds for kinds in kinds_by_part(program).values()) == 2
    assert_parts_match(program, model, (torch.randn(30) * 3,))


def test_compare_checks_every_step_op_by_op(sampler, tmp_path):
    model, program = sampler
    program.save_asset(tmp_path / "m.tmk")
    for simulate in (False, True):
        result = debugging.compare(converter(model), tmp_path / "m.tmk", noise(3), simulate=simulate)
        relus = [one for one in result.checks if one.origin.torch_op == "aten.relu.default"]
        assert (result.diverged, len({one.origin.fx_node for one in relus})) == (False, len(TIMESTEPS))


def test_a_wrong_op_in_a_repeated_part_is_found_at_its_line(tmp_path):
    model = Sampler()
    wrong = converter(model)
    wrong.register_lowering(torch.ops.aten.relu, lambda x: x.abs())
    wrong.convert(check=False).partition(ByCut("unet")).save_asset(tmp_path / "m.tmk")
    first = debugging.compare(converter(model), tmp_path / "m.tmk", noise(3)).first
    assert (first.part, first.origin.fx_node) == ("unet", "relu")
    assert ".relu()" in line_at(first.origin, "tests/helpers/denoising.py")


def test_a_profile_charges_a_part_for_all_its_steps(sampler, tmp_path):
    sampler[1].save_asset(tmp_path / "m.tmk")
    assert debugging.profile(tmp_path / "m.tmk", noise(3), runs=3, trace=tmp_path / "trace.json").runs == 3
    trace = (tmp_path / "trace.json").read_text()
    assert trace.count('"name": "unet.up"') == 3 * len(TIMESTEPS)


def test_a_stripped_asset_and_a_bundle_run_the_same(sampler, tmp_path):
    model, program = sampler
    program.save_asset(tmp_path / "m.tmk", debug="none")
    program.save_bundle(tmp_path / "bundle")
    inputs = noise(4)
    for path in ("m.tmk", "bundle"):
        with Model.open(tmp_path / path, threads=1) as opened:
            assert_same(list(opened.run(*inputs).values()), arrays(model(*inputs)))


LINES = (
    "linear({a}, u)",
    "linear({a}, v)",
    "mul({a}, {number})",
    "add({a}, {b})",
    "sub({a}, {number})",
    "tanh({a})",
    "sin({a})",
    "linear(context, u)",
)


@pytest.mark.parametrize("seed", range(LOOPS))
def test_random_loops_keep_their_results(seed):
    generator = random.Random(seed)
    body = [(generator.choice(LINES), generator.randint(1, 2), generator.randint(1, 9)) for _ in range(9)]
    names, lines = ["context", "x"], []
    for _ in range(4):
        for line, *back in body:
            a, b = (names[-min(steps, len(names))] for steps in back)
            names.append(f"t{len(names)}")
            lines.append(f"{names[-1]} = {line.format(a=a, b=b, number=generator.choice([0.5, 2.0, 3.0]))}")
    weights = {name: torch.randn(5, 5) / 3 for name in "uv"}
    lines[:0] = [f"{name} = constant(value=weight(float32[5, 5], '{name}'))" for name in weights]
    lines.append(f"return {{'y': {names[-1]}, 'z': {generator.choice(names[2:-1])}}}")
    text = "@size('n', 0, 9)\ndef main(x: float32[n, 5], context: float32[n, 5]):\n    " + "\n    ".join(lines)
    whole = parsed(text, weights)
    # The parser gives each line a place of its own, where a loop has one for all its rounds.
    ops = [op for op in whole._module.walk() if op.kind != "constant"]
    for index, op in enumerate(ops):
        op.lineage = ops[index % len(body)].origins
    inputs = torch.randn(3, 5), torch.randn(3, 5)
    want = list(loaded(whole).run(*inputs).values())
    for kind in ("tanh", "sin"):
        whole = whole.partition(ByCapability(unsupported=[kind]))
        assert_same(arrays(run_route(whole._module, "main", inputs)), want, atol=1e-4)
    assert_same(list(loaded(whole).run(*inputs).values()), want, atol=1e-4)
