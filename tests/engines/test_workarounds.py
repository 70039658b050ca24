"""The nodes that make up for one engine's habits must be harmless in the others."""

import math
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers.onnx_engines import ENGINES
from tests.helpers.parity import arrays, assert_same, convert


def pools(x):
    masked = x.masked_fill(torch.arange(x.shape[3]) % 2 == 1, -math.inf)
    return [F.max_pool2d(one, 3, 2, 1) for one in (x, x.relu(), F.silu(x), masked)]


def activations(x):
    wide = x * 60
    return wide.sigmoid(), wide.tanh(), F.softplus(wide), F.elu(x), 1 / torch.where(x > 0, x + 1, x - 1)


def waves(x):
    return (x.double() * 3).sin().float(), (x.double() * 3).cos().float()


def sums(x):
    return x.mean(), x.flatten(1).cumsum(1), (x * 9).long().sum(3), x.amax((1, 2)), x.argmin(3)


def norms(x):
    return F.instance_norm(x + 3)


def resizes(x):
    return F.interpolate(x, (12, 9), mode="bilinear"), F.interpolate(x, scale_factor=2.0)


def transforms(x):
    return torch.view_as_real(torch.fft.rfft(x[..., :8])), torch.view_as_real(torch.fft.fft(x[:, :, :4], dim=2))


def blind_attention(x):
    sees = (x[:, :1, :, :1] > 0) & (x[:, 1:, None, :, 0] > -1)
    masks = sees, torch.where(sees, x[..., :1], -math.inf)
    return [F.scaled_dot_product_attention(x, x.flip(2), x * 2, mask) for mask in masks]


def nans_by_design(x):
    holed = x.masked_fill(x > 1, math.nan)
    return holed.nanmedian(3).values, x[0, 0, 0, 0].nansum()


def empty_results(x):
    return x.neg(), x.new_zeros(2, 0), x[:, :0].long()


def accumulation(x):
    rows, columns = (x[0, 0, 0, :3] > 0).long() - 1, (x[0, 1, 0, :3] > 0).long() - 2
    return x[0, 0].index_put((rows, columns), x[0, 0, 1, :3], accumulate=True)


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.LSTM(4, 4, bidirectional=True)

    def forward(self, x):
        return self.layer(x[:, 0, :, :4])[0]


FUNCTIONS = pools, activations, waves, sums, norms, resizes, transforms, blind_attention
MODELS = {one.__name__: one for one in (*FUNCTIONS, nans_by_design, empty_results, accumulation)}
MODELS["recurrence"] = Recurrence()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(name):
        path = tmp_path_factory.mktemp(name) / "model.onnx"
        convert(MODELS[name], (torch.randn(2, 2, 10, 11),), [(0, 2, 3)]).save_onnx(path)
        return path

    return save


@pytest.mark.filterwarnings("ignore::tracemark.TracemarkWarning")
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", MODELS)
def test_the_result_is_eagers(name, engine, saved):
    x = torch.randn(3, 2, 12, 16)
    got = ENGINES[engine].run(saved(name), arrays(x))
    assert_same(got, arrays(MODELS[name](x)), rtol=1e-3, atol=1e-4)
