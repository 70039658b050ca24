"""Judges one entry of the operator database."""

import contextlib
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import onnx
import torch
from torch.export import Dim
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import tracemark
from tests.helpers.onnx_engines import ENGINES
from tests.helpers.parity import arrays, assert_fully_traced, assert_same, cloned
from tracemark.runtime import Model

GROWTH = 3
"""How much larger each dynamic size is in the second trial."""


@dataclass(frozen=True)
class Setting:
    dtype: str = "float32"
    samples: int = 4
    dynamic: bool = False
    opset: int | None = None
    engine: str = "onnxruntime"

    @property
    def tolerance(self):
        return {"rtol": 2e-2, "atol": 2e-2} if self.dtype == "float16" else {"rtol": 1e-3, "atol": 1e-4}

    def __str__(self):
        opset, engine = f"-opset{self.opset}" * bool(self.opset), f"-{self.engine}" * (self.engine != Setting.engine)
        return self.dtype + "-dynamic" * self.dynamic + opset + engine


class Skip(Exception):
    """The entry says nothing about a converter: it is random or uninitialised, or lacks the dtype."""


def entry_name(entry):
    return entry.name + (f".{entry.variant_test_name}" if entry.variant_test_name else "")


class Samples(torch.nn.Module):
    """Calls the operator once for each sample. The samples' tensors are the inputs."""

    def __init__(self, entry, samples):
        super().__init__()
        self.entry = entry
        calls = [(sample.input, sample.args, sample.kwargs) for sample in samples]
        self.leaves, self.spec = tree_flatten(calls, is_leaf=lambda leaf: isinstance(leaf, torch.Size))

    def example(self):
        return tuple(leaf.detach().clone().contiguous() for leaf in self.leaves if isinstance(leaf, torch.Tensor))

    def forward(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        results = [self.entry(x, *args, **kwargs) for x, args, kwargs in tree_unflatten(leaves, self.spec)]
        tensors = [leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor)]
        return tuple(torch.view_as_real(one.resolve_conj()) if one.is_complex() else one for one in tensors)


def judge(entry, setting):
    """A verdict (pass, skip, unexported, refused, closer, crash, invalid or wrong) and what lies behind it."""
    with warnings.catch_warnings(), tempfile.TemporaryDirectory() as folder:
        warnings.simplefilter("ignore")
        try:
            module, program, want = export_entry(entry, setting)
        except Skip as reason:
            return "skip", str(reason)
        except Exception as error:
            return "unexported", summary(error)
        stage, path = "crash", Path(folder, "model.onnx")
        try:
            converted = tracemark.Converter().add_exported_program(program).convert()
            converted.save_onnx(path, opset=setting.opset)
            stage = "invalid"
            onnx.checker.check_model(path, full_check=True)
            assert_fully_traced(path)
            got = ENGINES[setting.engine].run(path, arrays(module.example()))
            stage = "wrong"
            assert_same(got[: len(want)], want, **setting.tolerance)
            if setting.dynamic and (trial := _larger_trial(module, program)):
                stage = "invalid"
                converted.save_asset(path.with_suffix(".tmk"))
                # Sizes that the export or a lowering rules out are refused, which is no fault.
                with contextlib.suppress(tracemark.InputError):
                    got = list(Model.open(path.with_suffix(".tmk"), threads=1).run(*arrays(trial[0])).values())
                    stage = "wrong"
                    assert_same(got, trial[1], **setting.tolerance, where="at larger sizes")
        except Exception as error:
            if stage == "wrong" and is_eager_the_one_that_is_off(module, got, setting):
                return "closer", summary(error)
            is_meant = isinstance(error, tracemark.ConversionError) and not any(one.is_bug for one in error.refusals)
            return "refused" if is_meant else stage, summary(error)
    return "pass", ""


def is_eager_the_one_that_is_off(module, got, setting):
    """Whether a result that misses eager's matches, to the same tolerance, what eager gives in float64."""
    wide = [one.double() if one.is_floating_point() else one for one in module.example()]
    try:
        exact = [one.astype(ours.dtype) for one, ours in zip(arrays(module(*wide)), got, strict=False)]
        assert_same(got[: len(exact)], exact, **setting.tolerance)
    except Exception:
        return False
    return True


def summary(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


def export_entry(entry, setting):
    dtype = getattr(torch, setting.dtype)
    if "empty" in entry.name or not entry.supports_dtype(dtype, "cpu"):
        raise Skip("not for this dtype, or uninitialised")
    torch.manual_seed(0)
    samples = list(entry.sample_inputs("cpu", dtype))
    picks = sorted({int((index + 0.5) * len(samples) / setting.samples) for index in range(setting.samples)})
    samples = [samples[index] for index in picks]
    module = Samples(entry, samples)
    inputs = module.example()
    want = arrays(module(*cloned(inputs)))
    if not want or any(one.is_complex() for one in inputs):
        raise Skip("no real tensors")
    shapes = tuple({axis: Dim.AUTO for axis, size in enumerate(one.shape) if size > 1} or None for one in inputs)
    program = tracemark.export(module, cloned(inputs), dynamic_shapes=(shapes,) if setting.dynamic and inputs else None)
    is_plain_attention = "attention" in entry.name and not any(one.kwargs.get("dropout_p") for one in samples)
    tags = {tag for node in program.graph.nodes for tag in getattr(node.target, "tags", ())}
    if torch.Tag.nondeterministic_seeded in tags and not is_plain_attention:
        raise Skip("random")
    assert_same(arrays(program.module()(*cloned(inputs))), want, rtol=1e-3, atol=1e-4)
    return module, program, want


def _larger_trial(module, program):
    """Inputs grown along their dynamic axes, with eager's results; None when the operator rejects them."""
    examples = [node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    inputs = []
    for tensor, example in zip(module.example(), examples, strict=True):
        for axis, size in enumerate(example.shape):
            if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
                tensor = tensor.index_select(axis, torch.arange(size.node.hint + GROWTH) % size.node.hint)
        # Repeated rows would make ties and singular matrices, whose results are not unique.
        inputs.append(tensor * (1 - 0.3 * torch.rand_like(tensor)) if tensor.is_floating_point() else tensor)
    try:
        want = arrays(module(*cloned(inputs)))
        assert_same(arrays(program.module()(*cloned(inputs))), want, rtol=1e-3, atol=1e-4)
    except Exception:
        return None
    return inputs, want
