"""A refusal of a file that was written for another target says which target to use."""

import onnx
import pytest
import torch

from tests.helpers.engines import settings
from tracemark import Converter
from tracemark.formats.artifact import TARGET
from tracemark.precision import Policy
from tracemark.tensorrt import PipelineError, build_engines

ADVICE = 'target="tensorrt" (--target tensorrt)'
X = torch.randn(4, 64)


class Noisy(torch.nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


class Selecting(torch.nn.Module):
    def forward(self, x):
        return x.nonzero()


def converted(module, precision=None):
    return Converter().add_pytorch_module(module.eval(), (X,)).convert(precision=precision, check=False)


def refusal(folder, **choices):
    with pytest.raises(PipelineError) as failure:
        build_engines(folder, folder / "engines", settings=settings(**choices))
    return failure.value.components[0].error


@pytest.mark.parametrize(
    ("module", "precision", "options"),
    [
        (Noisy(), None, {}),
        (torch.nn.Linear(64, 64), Policy("int8-static", samples=[(X,)]), {"debug": "none"}),
        (torch.nn.Linear(64, 64), "int4", {"target": "onnxruntime"}),
    ],
    ids=["random", "static int8", "int4"],
)
def test_the_advice_is_given_and_works(module, precision, options, tmp_path):
    program = converted(module, precision)
    program.save_onnx(tmp_path / "m.onnx", **options)
    error = refusal(tmp_path)
    assert (f"written for the target {options.get('target', 'standard')!r}" in error, ADVICE in error) == (True, True)
    program.save_onnx(tmp_path / "m.onnx", target="tensorrt")
    assert build_engines(tmp_path, tmp_path / "engines", settings=settings())[0].status == "built"


def test_the_advice_is_only_for_a_file_that_another_target_could_mend(tmp_path):
    path = tmp_path / "m.onnx"
    converted(Selecting()).save_onnx(path)
    assert ADVICE not in refusal(tmp_path, precision="fp16")
    model = onnx.load(path)
    (recorded,) = (entry for entry in model.metadata_props if entry.key == TARGET)
    recorded.value = "tensorrt"
    onnx.save(model, path)
    assert ADVICE not in refusal(tmp_path)
    # The first releases did not record the target.
    model.metadata_props.remove(recorded)
    onnx.save(model, path)
    assert f"If it was written for another target, convert the model with {ADVICE}" in refusal(tmp_path)
    del model.metadata_props[:]
    model.producer_name = "pytorch"
    onnx.save(model, path)
    assert ADVICE not in refusal(tmp_path)
