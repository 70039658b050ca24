"""The table of preludes, and the checks that they share."""

from contextlib import contextmanager, nullcontext

import numpy as np

from tracemark.debugging import read_debug_infos
from tracemark.runtime import Model

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PRELUDES = dict.fromkeys(
    ("guides/installing", "reference/command-line", "reference/packages", "reference/tracing", "internals/ir"),
    nullcontext,
)


def prelude(*pages):
    return lambda function: PRELUDES.update(dict.fromkeys(pages, contextmanager(function)))


def assert_near(got, want, atol=1e-4):
    np.testing.assert_allclose(got, want.detach(), atol=atol)


def run(path, *inputs):
    with Model.open(path) as model:
        return next(iter(model.run(*inputs).values()))


def kinds(path):
    return [op.kind for op in read_debug_infos(path)[0].operations]
