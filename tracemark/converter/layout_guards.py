"""Keeps an export from recording that a tensor is not contiguous, where nothing relies on that.

For `x[:, -n:]` it would record `n != x.shape[1]`, and so refuse a decoder's first call, whose cache is empty. Such a
guard cannot be waived afterwards: it reads like that of a Python branch, and stands for any that follows it.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import _prims_common

from tracemark.converter.shapes.input_sizes import example_size


@contextmanager
def without_layout_guards() -> Iterator[None]:
    """This changes torch for the whole process, so only one thread at a time may be inside."""
    guarded: Callable[..., Any] = _prims_common.check_contiguous_sizes_strides
    thread = threading.get_ident()

    def is_contiguous(sizes: Sequence[Any], strides: Sequence[Any], false_if_dde: bool = False) -> Any:
        # With that flag the caller takes "no" to mean "not known", and goes a way that is right for any layout.
        if false_if_dde and threading.get_ident() == thread:
            example = [list(map(example_size, one)) for one in (sizes, strides)]
            if not any(None in one for one in example) and not guarded(*example):
                return False
        return guarded(sizes, strides, false_if_dde)

    _prims_common.check_contiguous_sizes_strides = is_contiguous
    try:
        yield
    finally:
        _prims_common.check_contiguous_sizes_strides = guarded
