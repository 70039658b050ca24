import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tracemark
from tests.helpers.parity import arrays, assert_matches, assert_program_matches, assert_same, export
from tracemark.runtime import Model


def randomised(module):
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2.0)
    return module


def norms():
    return randomised(
        nn.Sequential(
            nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 1)),
            nn.BatchNorm1d(4, track_running_stats=False),
            nn.GroupNorm(2, 4),
            nn.InstanceNorm1d(4, affine=True),
            nn.InstanceNorm1d(4, track_running_stats=True),
            nn.LocalResponseNorm(2, alpha=0.5),
            nn.BatchNorm1d(4, affine=False),
        )
    ).eval()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_layers_at_dynamic_sizes(dtype):
    trials = [(torch.randn(n, 4, length, dtype=dtype),) for n, length in ((3, 5), (1, 9))]
    assert_matches(norms().to(dtype), *trials, dynamic=[(0, 2)], atol=1e-4)


def test_layers_after_torch_has_decomposed_them():
    model, given = nn.Sequential(norms(), nn.LayerNorm(5), nn.RMSNorm(5)), (torch.randn(3, 4, 5),)
    program = tracemark.Converter().add_exported_program(export(model, given).run_decompositions()).convert()
    assert_program_matches(program, model, [given], atol=1e-4)


def test_a_large_mean_does_not_swamp_the_variance():
    def normalise(x):
        return F.layer_norm(x, (64,)), F.group_norm(x, 2), F.instance_norm(x)

    assert_matches(normalise, (torch.randn(2, 4, 64) + 1000,), atol=2e-3)


def test_an_empty_batch():
    def normalise(x, mean):
        return F.layer_norm(x, (5,)), F.group_norm(x, 2), F.batch_norm(x, mean, mean)

    assert_matches(normalise, *[(torch.randn(n, 4, 5), torch.rand(4)) for n in (2, 0)], dynamic=[(0,), ()])


@pytest.mark.parametrize("decompose", [False, True])
def test_training_updates_the_running_statistics(decompose, tmp_path):
    model = randomised(nn.Sequential(nn.BatchNorm1d(4), nn.InstanceNorm1d(4, track_running_stats=True)))
    eager, batches = copy.deepcopy(model), torch.randn(2, 3, 4, 5)
    exported = export(model, (batches[0],))
    with pytest.warns(tracemark.errors.TracemarkWarning, match="training mode"):
        converter = tracemark.Converter().add_exported_program(exported.run_decompositions() if decompose else exported)
        program = converter.add_pytorch_module(model.eval(), (batches[0],), entrypoint_name="evaluate").convert()
    program.save_asset(tmp_path / "model.tmk")
    asset = Model.open(tmp_path / "model.tmk", threads=1)
    for batch in batches:
        assert_same(list(asset.run(batch.numpy()).values()), arrays(eager(batch)))
    assert_same(list(asset["evaluate"].run(batches[0].numpy()).values()), arrays(eager.eval()(batches[0])))


def test_statistics_given_as_inputs_are_written():
    def normalise(x, mean, variance):
        return torch.ops.aten._native_batch_norm_legit(x, None, None, mean, variance, True, 0.3, 1e-5)

    with pytest.warns(tracemark.errors.TracemarkWarning, match="training mode"):
        assert_matches(normalise, (torch.randn(3, 4, 5), torch.randn(4), torch.rand(4)))
