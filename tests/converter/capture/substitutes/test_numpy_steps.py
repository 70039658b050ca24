"""NumPy inside `forward` gives NumPy's own values and dtypes, or is refused at its line."""

import math
import queue
import threading

import numpy as np
import pytest
import torch
from torch.nn.utils import rnn

import tracemark
from tests.helpers.parity import assert_matches, convert


def rows(*counts):
    return [(torch.randn(count, 4),) for count in counts]


def test_preprocessing():
    def prepare(x):
        a = np.log1p(np.abs(x.detach().cpu().numpy()))
        a = (a - a.mean(1, keepdims=True)) / (a.std() + 1e-6)
        levels = np.clip(np.asarray(x) * 50, 0, 255).astype(np.uint8)
        grey = np.dot(levels[:, 2::-1], [0.3, 0.6, 0.1])
        return torch.from_numpy(a), torch.tensor(grey), torch.as_tensor(levels > 300), x * x.numpy().max()

    assert_matches(prepare, *rows(5, 8, 1), dynamic=[(0,)])


def test_an_array_shares_the_memory_of_its_tensor():
    def write(x):
        y = x.clone()
        a, copy = y.numpy(), np.array(y.numpy())
        corner = a[..., 0].sum()
        a[a < 0] = 0
        a *= 2
        a[:, 1:] = a[:, :-1]
        np.minimum(a, 1, out=a)
        filled = np.zeros_like(a, shape=(2,))
        filled[0] = corner
        return y, torch.tensor(filled), torch.tensor(copy), torch.tensor(corner)

    assert_matches(write, *rows(5, 8, 1, 0), dynamic=[(0,)])


def test_numpy_on_sizes():
    def scale(x):
        n = x.shape[0]
        widened = x.numpy() / (np.sqrt(n) + 1), x.numpy() / n, np.arange(n) / np.prod(x.shape)
        half = x[: int(np.ceil(n / 2))], x[: np.ceil(np.log2(n)).astype(int)], torch.tensor(np.sqrt(n))
        return x / np.sqrt(n), x * np.log(n), x.view(-1, np.prod(x.shape)), half, *map(torch.from_numpy, widened)

    assert_matches(scale, *rows(5, 8, 3), dynamic=[(0,)])


def test_scalars_and_arrays_as_indices():
    def pick(x):
        is_kept = x.numpy()[:, 0] > 0
        return x[is_kept], x[: is_kept.sum()], torch.zeros(is_kept.sum(), 2), x[: math.ceil(is_kept.mean())]

    assert_matches(pick, *rows(5, 8), (-torch.ones(3, 4),), dynamic=[(0,)])


def test_a_branch_on_an_array_keeps_both_sides():
    def normalise(x):
        a = x.numpy()
        if a.max() > 1:
            a = a / a.max()
        return torch.from_numpy(a)

    assert_matches(normalise, (torch.rand(3, 4) + 1,), (torch.rand(5, 4),), dynamic=[(0,)])


# Each takes an array of four columns, and its number of rows.
STEPS = [
    lambda a, h: np.log1p(np.abs(a)),
    lambda a, h: (a - a.mean(0)) / (a.std(axis=0, ddof=1) + 1e-6),
    lambda a, h: a * np.float64(2) + np.arange(4),
    lambda a, h: np.ones(4, np.float32) * a + [1, 2, 3, 4],
    lambda a, h: (a * 9).astype(np.int32) // 2 + (a * 9).astype(np.int32) % 3 / 2,
    lambda a, h: (np.abs(a) * 50).astype(np.uint8).sum(0).astype(np.int64),
    lambda a, h: (np.abs(a) * 50).astype(np.uint8).mean(0),
    lambda a, h: (np.abs(a) * 50).astype(np.uint8) < 300,
    lambda a, h: np.where(a > 0, a, 0.5),
    lambda a, h: np.where(a > 0, 1, 0),
    lambda a, h: np.stack(np.where(a > 0)),
    lambda a, h: a[a > 0],
    lambda a, h: a[::-1, 3:0:-2].copy(),
    lambda a, h: a[None][0, :, [1, 2]],
    lambda a, h: a[a.argmax(0), np.arange(4)],
    lambda a, h: a[a[:, 0].argmax()],
    lambda a, h: a.T @ a,
    lambda a, h: np.dot(a[:, :3], [0.3, 0.6, 0.1]),
    lambda a, h: np.concatenate([a, a.astype(int), np.ones((1, 4))]),
    lambda a, h: np.stack([a, a], -1).reshape(h, -1).transpose(1, 0),
    lambda a, h: np.expand_dims(a, 0).squeeze(0).flatten(),
    lambda a, h: np.median(a, 0),
    lambda a, h: np.percentile(a, 30, axis=0),
    lambda a, h: np.sort(a, 0),
    lambda a, h: np.argsort(-a, axis=1),
    lambda a, h: np.take_along_axis(a, a.argsort(1), 1),
    lambda a, h: np.take(a, [0, 2], axis=1),
    lambda a, h: np.repeat(a, 2, 0),
    lambda a, h: np.tile(np.arange(3), (h, 1)),
    lambda a, h: np.roll(a, 1, 0),
    lambda a, h: np.split(a, 2, 1)[1],
    lambda a, h: np.cumsum(a > 0, 0),
    lambda a, h: np.diff(a, axis=1),
    lambda a, h: np.linalg.norm(a, axis=1, keepdims=True),
    lambda a, h: np.linalg.inv(a.T @ a + np.eye(4)),
    lambda a, h: np.abs(np.fft.rfft(a)),
    lambda a, h: np.fft.irfft(np.fft.rfft(a, axis=0), h, axis=0),
    lambda a, h: np.einsum("ij,kj->ik", a, a),
    lambda a, h: np.outer(a[0], a[:, 0]),
    lambda a, h: np.round(a, 1),
    lambda a, h: np.nan_to_num(np.log(a)),
    lambda a, h: np.pad(a, ((1, 2), (0, 5)), mode="reflect"),
    lambda a, h: np.pad(a, (h, 1), mode="symmetric"),
    lambda a, h: np.pad(a, 1, constant_values=2),
    lambda a, h: np.zeros_like(a) + np.full_like(a, 2, dtype=np.float64),
    lambda a, h: np.unique(a.round()),
    lambda a, h: np.bincount(a.argmax(1), minlength=4),
    lambda a, h: np.average(a, axis=1, weights=[1, 2, 3, 4]),
    lambda a, h: np.array([a.min(), a.max(), 1]),
    lambda a, h: np.ascontiguousarray(a.T),
    lambda a, h: np.flip(a, 1).copy(),
    lambda a, h: a.max(axis=(0, 1), keepdims=True) - np.ptp(a),
    lambda a, h: a / np.sqrt(h),
    lambda a, h: a / (np.sqrt(h) + 1),
    lambda a, h: a / h,
    lambda a, h: a * np.log(h),
    lambda a, h: np.linspace(0, 1, h),
    lambda a, h: np.linspace(0, 10, h, False, dtype=int),
    lambda a, h: np.arange(1, h, 0.5),
    lambda a, h: np.arange(h, 0, -2),
    lambda a, h: np.zeros((h, 2), np.float32) + np.eye(h, 2),
    lambda a, h: np.hstack([a, a]),
    lambda a, h: np.meshgrid(np.arange(h), np.arange(3))[0].copy(),
    lambda a, h: np.sign(a) * np.maximum(a, 0) ** 2,
    lambda a, h: np.count_nonzero(a > 0, axis=0),
    lambda a, h: np.triu(a),
    lambda a, h: np.searchsorted(np.arange(3.0), a),
    lambda a, h: np.isclose(a, 0.5, atol=0.3),
]


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:invalid value encountered")
@pytest.mark.parametrize("step", STEPS, ids=lambda step: f"line-{step.__code__.co_firstlineno}")
def test_a_step_matches_numpy(step):
    assert_matches(lambda x: torch.from_numpy(step(x.numpy(), x.shape[0])), *rows(5, 8, 3), dynamic=[(0,)])


REFUSED = {
    "the NumPy function interp": lambda x: np.interp(x.numpy(), [0, 1], [1, 2]),
    "the NumPy function add.reduceat": lambda x: np.add.reduceat(x.numpy(), [0]),
    "the argument `where`": lambda x: np.add(x.numpy(), 1, out=x.numpy(), where=True),
    "`tobytes` of a NumPy array": lambda x: x.numpy().tobytes(),
    "as other libraries do": lambda x: np.zeros((2, 4)).__setitem__(..., x.numpy()),
    "writing into a fixed NumPy array": lambda x: np.zeros((2, 4)).__iadd__(x.numpy()),
    "Write to a copy": lambda x: x.numpy()[::-1].fill(0),
    "Use torch.from_numpy": lambda x: x * x.numpy(),
    "Call `.numpy": lambda x: np.sqrt(x),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_other_steps_are_refused(reason):
    line = REFUSED[reason].__code__.co_firstlineno
    with pytest.raises(tracemark.ConversionError, match=rf"(?s){reason}.*test_numpy_steps.py:{line}\n"):
        convert(REFUSED[reason], *rows(2))


def test_patches_reach_no_other_thread_and_are_undone():
    def patched():
        return np.array, np.ones.__code__, torch.from_numpy, rnn.pad_packed_sequence.__code__, dir(torch.SymInt)

    before, seen = patched(), queue.SimpleQueue()

    def forward(x):
        size = x.shape[0]
        thread = threading.Thread(target=lambda: seen.put(type(np.full(1, size, dtype=object))))
        thread.start()
        thread.join()
        return np.interp(np.asarray(x), [0], [1])

    with pytest.raises(tracemark.ConversionError):
        convert(forward, *rows(2), [(0,)])
    assert patched() == before
    assert seen.get_nowait() is np.ndarray
