"""Each save is checked against the module: wrong models fail with a line, and right ones pass."""

import itertools
import json
import operator
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from tests.helpers.parity import Function
from tracemark import ConversionError, Converter
from tracemark.partitioning import ByCut
from tracemark.precision import Policy
from tracemark.runtime import Model

pytestmark = pytest.mark.filterwarnings("ignore:.*computed in fp32 here")


def converter(model, *example):
    return Converter().add_pytorch_module(model if isinstance(model, nn.Module) else Function(model), example)


def checked(program, folder):
    program.save_asset(folder / "m.tmk")
    return program.check_result


def wrongly_lowered():
    def function(x):
        return torch.tanh(x * 2) + 1

    return converter(function, torch.rand(2, 3)).register_lowering(torch.ops.aten.tanh, torch.sigmoid)


SAVES = {
    "asset": lambda program, path: program.save_asset(path),
    "stripped": lambda program, path: program.save_asset(path, debug="none"),
    "onnx": lambda program, path: program.save_onnx(path),
    "bundle": lambda program, path: program.save_bundle(path),
    "engines": lambda program, path: program.save_tensorrt(path),
}


@pytest.mark.parametrize("kind", SAVES)
def test_a_wrong_op_fails_every_kind_of_save_with_its_line(kind, tmp_path):
    program = wrongly_lowered().convert()
    with pytest.raises(ConversionError, match=r"(?s)failed the check.*first divergence.*torch\.tanh\(x \* 2\)"):
        SAVES[kind](program, tmp_path / "m")
    assert program.check_result.passed is False and not list(tmp_path.iterdir())


def test_a_failed_save_keeps_the_earlier_file_and_the_check_can_be_turned_off(tmp_path):
    converter(nn.Linear(300, 300), torch.rand(2, 300)).convert().save_onnx(tmp_path / "m.onnx", external_data=True)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    wrong = converter(nn.Sequential(nn.Linear(300, 300), nn.Tanh()), torch.rand(2, 300))
    wrong.register_lowering(torch.ops.aten.tanh, torch.sigmoid)
    with pytest.raises(ConversionError, match="check=False"):
        wrong.convert().save_onnx(tmp_path / "m.onnx", external_data=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert checked(wrong.convert(check=False), tmp_path).passed is None


@pytest.mark.parametrize("values", [itertools.count, lambda: itertools.chain([1, 1], itertools.repeat(2))])
def test_state_outside_the_module_fails(values, tmp_path):
    steps = operator.methodcaller("__next__"), values()
    with pytest.raises(ConversionError, match=r"(?s)state that an export cannot see.*test_default_check\.py"):
        checked(converter(lambda x: x * steps[0](steps[1]), torch.rand(3)).convert(), tmp_path)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_path_that_only_eager_takes_fails_with_the_line(tmp_path):
    class Padded(nn.Module):
        def __init__(self, **options):
            super().__init__()
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1, **options)

        def forward(self, x, padding):
            return self.encoder(x, src_key_padding_mask=padding)

    example = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    with pytest.raises(ConversionError, match=r"(?s)called from .*test_default_check\.py.*enable_nested_tensor=False"):
        checked(converter(Padded().eval().requires_grad_(False), *example).convert(), tmp_path)
    for module, has_two_results in (
        (Padded(), True),
        (Padded(enable_nested_tensor=False).requires_grad_(False), False),
    ):
        result = checked(converter(module.eval(), *example).convert(), tmp_path)
        assert result.passed and ("with gradients" in str(result)) == has_two_results


def chaotic(x):
    for _ in range(60):
        x = 3.99 * x.exp().log() * (1 - x)
    return x


HILBERT = 1 / (torch.arange(8)[:, None] + torch.arange(8) + 1.0)


@pytest.mark.parametrize(
    ("function", "example"),
    [
        (lambda x: x + torch.randn_like(x), torch.zeros(8)),
        (lambda x: x[torch.rand_like(x) > 0.5], torch.ones(64)),
        (lambda x: nn.functional.dropout(x, 0.5, training=True), torch.ones(64)),
        (lambda x: torch.empty_like(x), torch.ones(4096)),
        (torch.linalg.inv, HILBERT),
        (chaotic, torch.rand(16) * 0.8 + 0.1),
        (lambda x: (x.exp() * 1e7).sin(), torch.rand(64)),
        (lambda x: x.softmax(0).sum() - 1, torch.rand(999)),
        (lambda x: x.relu().topk(40).indices, -torch.rand(64)),
        (lambda x: x.log(), torch.tensor([-1.0, 0, 1])),
        (lambda x: (x.to(torch.complex64) * 1j, x.shape[0], None), torch.rand(3)),
    ],
)
def test_a_right_model_passes_whether_random_or_ill_conditioned(function, example, tmp_path):
    assert checked(converter(function, example).convert(), tmp_path).passed


def test_randomness_in_one_output_excuses_no_other(tmp_path):
    wrong = converter(lambda x: (torch.rand_like(x), x.tanh()), torch.rand(3))
    with pytest.raises(ConversionError, match="output_1"):
        checked(wrong.register_lowering(torch.ops.aten.tanh, torch.sigmoid).convert(), tmp_path)


def test_the_module_its_example_and_the_random_numbers_are_left_as_they_were(tmp_path):
    module = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(3), nn.Dropout())
    x = torch.randn(4, 3)
    program = converter(module, x).convert()
    module.eval()
    before = [one.clone() for one in (x, torch.get_rng_state(), *module.buffers())]
    assert checked(program, tmp_path).passed
    torch.testing.assert_close([x, torch.get_rng_state(), *module.buffers()], before, rtol=0, atol=0)
    assert not module[2].training


def test_each_entry_point_is_held_against_the_module_as_it_was_exported(tmp_path):
    class Switched(nn.Module):
        scale = 1

        def forward(self, x):
            return x * self.scale

    module, both = Switched(), Converter()
    for module.scale in (2, 3):
        both.add_pytorch_module(module, (torch.ones(3),), entrypoint_name=f"times_{module.scale}")
    assert checked(both.convert(), tmp_path).passed and module.scale == 3


def test_parts_and_paired_state_are_checked(tmp_path):
    program = converter(nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 2)), torch.rand(2, 3)).convert()
    assert checked(program.partition(ByCut("0")), tmp_path).passed
    paired = Converter().add_pytorch_module(
        Function(lambda x, past: (x * 2, (x + past).tanh())),
        (torch.rand(3), torch.rand(3)),
        state_pairs={"args_1": "output_1"},
    )
    assert checked(paired.convert(), tmp_path).passed
    with pytest.raises(ConversionError, match="output_1"):
        checked(paired.register_lowering(torch.ops.aten.tanh, torch.sigmoid).convert(), tmp_path)


def test_what_cannot_be_checked_says_why(tmp_path):
    layer, x = nn.Linear(3, 3), torch.rand(2, 3)
    results = [
        checked(converter(layer, x).convert(weights=nn.Linear(3, 3).state_dict()), tmp_path),
        checked(Converter().add_exported_program(torch.export.export(layer, (x,))).convert(), tmp_path),
        checked(converter(nn.Embedding(4, 2), torch.tensor([9])).convert(), tmp_path),
    ]
    for result, reason in zip(results, ("weights", "without its module", "IndexError"), strict=True):
        assert result.passed is None and str(result).startswith("not checked") and reason in str(result)


def test_fp16_that_overflows_only_in_true_half_precision_fails(tmp_path):
    module = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32), nn.LayerNorm(32))
    module[0].weight.data *= 1000
    with pytest.raises(ConversionError, match=r"(?s)NaN or infinity.*first divergence"):
        checked(converter(module, torch.randn(8, 32) * 200).convert(precision="fp16"), tmp_path)


def test_an_overflow_is_found_beside_outputs_that_no_op_computes(tmp_path):
    linear = nn.Linear(32, 32)
    module = Function(lambda x: (linear(x * 1000).tanh() * linear(x * 1000), x, torch.ones(2)))
    module.linear = linear
    with pytest.raises(ConversionError, match=r"first divergence: .*test_default_check\.py"):
        checked(converter(module, torch.randn(8, 32) * 200).convert(precision="fp16"), tmp_path)


class Classifier(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))

    def forward(self, x):
        return {"logits": super().forward(x)}


def test_a_lower_precision_gets_a_verdict_in_words(tmp_path):
    source = converter(Classifier(), torch.randn(32, 64))
    fp16, int4 = (checked(source.convert(precision=one), tmp_path) for one in ("fp16", "int4"))
    assert (fp16.verdict, fp16.tolerance, int4.tolerance) == ("very close", 0.02, 0.6)
    assert 0.95 < int4.cosine < 0.999 < fp16.cosine and 0.5 < int4.top_token_agreement <= 1
    assert f"{int4.verdict}; cosine 0.9" in str(int4) and "top token agrees" in str(int4)


def test_an_offset_in_all_logits_fails_only_at_full_precision(tmp_path):
    module = Classifier()
    module[2] = Function(torch.neg)
    source = converter(module, torch.randn(32, 64)).register_lowering(torch.ops.aten.neg, lambda x: 1 - x)
    assert checked(source.convert(precision="fp16"), tmp_path).verdict == "very close"
    with pytest.raises(ConversionError, match="failed the check"):
        checked(source.convert(), tmp_path)


@pytest.mark.parametrize(
    "finish", [lambda y: (y.tanh() * 32767).round().to(torch.int16), lambda y: y.argmax(-1)], ids=["samples", "ids"]
)
def test_integer_outputs_tell_a_broken_precision_from_a_good_one(finish, tmp_path):
    module, x = nn.Sequential(nn.Linear(64, 64), Function(finish)), torch.randn(200, 64)
    assert checked(converter(module, x).convert(precision="int8"), tmp_path).verdict in ("very close", "close")
    module[0].weight.data[:, 0], x[:, 0] = 50, 0
    with pytest.raises(ConversionError, match="broken"):
        checked(converter(module, x).convert(precision="int8"), tmp_path)


def test_samples_take_the_place_of_the_example(tmp_path):
    source = converter(Classifier(), torch.randn(32, 64) * 1000)
    program = source.convert(precision=Policy("int8-static", samples=[(torch.randn(32, 64),)]))
    assert checked(program, tmp_path).cosine > 0.99
    assert checked(source.convert(precision=program.precision_plan), tmp_path).passed is None


FACTORY = """import torch, tracemark
def build():
    converter = tracemark.Converter().add_pytorch_module(torch.nn.Tanh(), (torch.ones(3),))
    return converter.register_lowering(torch.ops.aten.tanh, torch.sigmoid)
"""


def test_the_command_exits_with_1_unless_told_not_to_check(tracemark, tmp_path):
    (tmp_path / "wrong_factory.py").write_text(FACTORY)
    line = "convert", "wrong_factory.py:build", "-o", "m.tmk"
    code, out = tracemark(*line, "--json")
    assert (code, json.loads(out.splitlines()[0])["check"]["passed"], (tmp_path / "m.tmk").exists()) == (
        1,
        False,
        False,
    )
    code, out = tracemark(*line, "--no-check")
    assert (code, "not checked" in out, (tmp_path / "m.tmk").exists()) == (0, True, True)


def test_threads_export_convert_and_save_at_once(tmp_path):
    module = Function(lambda x: x.renorm(2, 0, 1.0).rot90().diff() + torch.trapezoid(x.kron(x)).nanmean())
    patched, barrier = (nn.Module.__call__, nn.Module.__getattr__), threading.Barrier(4)

    def work(number):
        x = torch.randn(3, 11 + number)
        barrier.wait()
        program = converter(module, x).convert()
        program.save_asset(tmp_path / f"{number}.tmk")
        return x, program.check_result.passed

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(4)))
    assert (nn.Module.__call__, nn.Module.__getattr__) == patched
    for number, (x, passed) in enumerate(results):
        assert passed
        np.testing.assert_allclose(Model.open(tmp_path / f"{number}.tmk").run(x)["output"], module(x), atol=1e-4)
