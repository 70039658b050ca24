"""Inputs that elementwise functions get wrong, and a way to check many functions in one export."""

import math

import torch

from tests.helpers.parity import assert_matches


def hard_floats(dtype, largest=math.inf):
    """Both signs of magnitudes from 0 to `largest`, and NaN."""
    magnitudes = [0, 1e-20, 1e-7, 1e-3, 0.1, 0.5, 1, 1.25, 2, 3, 7.3, 10, 25.5, 80, 130, 1000, 1e7, 1e20, math.inf]
    kept = torch.tensor([one for one in magnitudes if one <= largest], dtype=torch.float64)
    return torch.cat([kept, -kept, torch.tensor([math.nan])]).to(dtype)


def hard_integers(dtype):
    limits = torch.iinfo(dtype)
    middle = [-(2**53) - 1, -(2**31) - 1, -70, -7, -2, -1, 0, 1, 2, 3, 7, 8, 31, 62, 63, 64, 2**31, 2**53 + 1]
    return torch.tensor(
        [limits.min + 1, *(n for n in middle if limits.min <= n <= limits.max), limits.max], dtype=dtype
    )


def every_pair(values):
    return tuple(column.contiguous() for column in torch.cartesian_prod(values, values).T)


def assert_all_match(functions, *tensors, **tolerance):
    """On vectors of one dynamic length: as given, with one element, and with none."""
    trials = [tensors, tuple(one[-1:] for one in tensors), tuple(one[:0] for one in tensors)]
    dynamic = [(0,)] * len(tensors)
    return assert_matches(lambda *given: [one(*given) for one in functions], *trials, dynamic=dynamic, **tolerance)


def relative(dtype):
    """A tolerance under which small results must be right too."""
    return {"rtol": 1e-12 if dtype == torch.float64 else 1e-5, "atol": torch.finfo(dtype).tiny}
