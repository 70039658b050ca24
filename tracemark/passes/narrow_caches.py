"""Stores a key-value cache in the 16-bit dtype in which attention reads it, which changes no result."""

from functools import partial

import torch

from tracemark.ir import Builder, EntryPoint, Module, Op, Rewriter, Value
from tracemark.ir.constants import Stored
from tracemark.ir.types import is_half
from tracemark.passes.precision.formats import dtype_label


def narrow_caches(module: Module, rewriter: Rewriter) -> None:
    """Give each growing state that attention reads only through a cast to 16 bits that dtype.

    A kernel can then append to it in place, and no call casts the whole cache.

    Before:
        all_keys = concat(keys, k, axis=2)  # the state's next value
        narrow = cast(all_keys, dtype=float16)
    After:
        narrow = cast(k, dtype=float16)
        all_keys = concat(keys, narrow, axis=2)
    """
    # The routes of a partitioned module have the states' dtypes written into them.
    for name, initial in () if module.routes else list(module.states.items()):
        pasts = {entry.name: one for entry in module.entry_points.values() if (one := _argument(entry, name))}
        casts = [_only_reading(module.entry_points[entry], past) for entry, past in pasts.items() if past.users]
        dtypes = {cast.result.dtype if cast else None for cast in casts}
        if initial.numel or len(dtypes) != 1 or (dtype := dtypes.pop()) is None:
            continue
        module.states[name] = Stored(initial.tensor().to(dtype))
        for past in pasts.values():
            past.type = past.type.with_dtype(dtype)
        for cast in filter(None, casts):
            joining = cast.operands[0].op
            assert joining is not None
            rewriter.fuse([joining, cast], joining, partial(_append_narrow, joining, dtype))
        for entry in module.entry_points.values():
            _narrow_updates(entry, rewriter, name, dtype)


def _argument(entry: EntryPoint, name: str) -> Value | None:
    return next((one for one in entry.graph.arguments if one.name == name), None)


def _only_reading(entry: EntryPoint, past: Value) -> Op | None:
    """Return the cast, if the state is only appended to, and the longer one is only stored and cast for attention."""
    joining, *others = past.users
    if others or not isinstance(joining, Op) or joining.kind != "concat" or joining.operands[0] is not past:
        return None
    results = zip(entry.outputs, entry.graph.results, strict=True)
    updated = [output.updates for output, result in results if result is joining.result]
    readers = [user for user in joining.result.users if isinstance(user, Op)]
    if [one.kind for one in readers] != ["cast"] or updated != [past.name] or past.dtype != torch.float32:
        return None
    (cast,) = readers
    is_attended = all(isinstance(user, Op) and user.kind == "attention" for user in cast.result.users)
    return cast if is_attended and is_half(cast.result.dtype) else None


def _append_narrow(joining: Op, dtype: torch.dtype, b: Builder) -> list[Value]:
    longer = b.concat([b.cast(one, dtype) for one in joining.operands], joining["axis"])
    return [b.cast(longer, joining.result.dtype), longer]


def _narrow_updates(entry: EntryPoint, rewriter: Rewriter, state: str, dtype: torch.dtype) -> None:
    """Make each output that is the state's next value take its new dtype."""
    results, wide = list(entry.graph.results), []
    for index, output in enumerate(entry.outputs):
        if output.updates != state:
            continue
        made = results[index].op
        if made and made.kind == "cast" and made.operands[0].dtype == dtype:
            results[index] = made.operands[0]
            wide.append(made)
        else:
            results[index] = rewriter.appending(entry.graph, (output.origin,)).cast(results[index], dtype)
        if narrow := results[index].op:
            rewriter.note(narrow, precision=dtype_label(dtype), precision_reason="attention reads the cache in it")
    entry.graph.set_results(results)
    for cast in wide:
        if not cast.result.users:
            rewriter.erase(cast)
