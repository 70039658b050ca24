"""Applies choices to a module: wrap each op in casts, then let the casts between neighbours cancel.

Cancelling builds no ops, so each op keeps its own origins and does not collect those of the ops before it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial

import torch

from tracemark.errors import ConversionError
from tracemark.ir import Builder, EntryPoint, Module, Op, Rewriter, Value
from tracemark.ir.constants import Constant
from tracemark.passes.precision.choice import Choice
from tracemark.passes.precision.formats import FLOATS, dtype_label
from tracemark.passes.precision.forms import FormBuilder, converted
from tracemark.passes.precision.notes import note_choice
from tracemark.passes.precision.ranges import finite_peak
from tracemark.passes.precision.survey import Site, float_dtype


def apply_choices(
    module: Module,
    rewriter: Rewriter,
    choices: Mapping[Op, Choice],
    block_size: int | None = None,
    interface: tuple[Mapping[str, torch.dtype], torch.dtype] | None = None,
) -> None:
    """`interface` is the dtype that each entry point's inputs, outputs and states leave, and the one they take."""
    forms = FormBuilder(block_size, gathered_weights(choices), _read_in_several_dtypes(module, choices))
    restorers: list[Op] = []

    def retype(choice: Choice, b: Builder, op: Op) -> Sequence[Value]:
        results = []
        for old, new in zip(op.results, forms.build(b, op, op.operands, choice), strict=True):
            if new.dtype != old.dtype:
                restorers.append(b.build("cast", new, dtype=old.dtype))
                new.holds, new = old.holds.copy(), restorers[-1].result
            results.append(new)
        return results

    for op, choice in choices.items():
        note_choice(rewriter, op, choice)
        if op.graph and (choice.quantization or choice.floats != dtype_label(float_dtype(op) or torch.float32)):
            rewriter.rewrite(op, partial(retype, choice))
    if interface:
        olds, new = interface
        module.states = {name: _retyped(one, {*olds.values()} - {new}, new) for name, one in module.states.items()}
        for name, entry in module.entry_points.items():
            restorers += _retype_interface(entry, rewriter, olds[name], new) if olds[name] != new else []
    for restorer in restorers:
        for reader in list(restorer.result.users):
            if isinstance(reader, Op) and reader.kind == "cast":
                rewriter.rewrite(reader, partial(_recast, restorer.operands[0]))


def _recast(source: Value, b: Builder, op: Op) -> Value:
    return b.cast(source, op["dtype"])


def gathered_weights(ops: Iterable[Op]) -> frozenset[Constant]:
    return frozenset(site.weight for op in ops if op.kind == "gather" and (site := Site.of(op)))


def _read_in_several_dtypes(module: Module, choices: Mapping[Op, Choice]) -> frozenset[Constant]:
    dtypes: defaultdict[Constant, set[torch.dtype]] = defaultdict(set)
    for op in (op for graph in module.graphs() for op in graph.walk()):
        for constant in (one.constant for one in op.operands if one.constant and not one.constant.is_small):
            is_retyped = op in choices and choices[op].floats in FLOATS
            dtypes[constant].add(FLOATS[choices[op].floats] if is_retyped else constant.type.dtype)
    return frozenset(constant for constant, read_as in dtypes.items() if len(read_as) > 1)


def _retyped(initial: Constant, olds: Collection[torch.dtype], new: torch.dtype) -> Constant:
    if initial.type.dtype not in olds:
        return initial
    if (peak := finite_peak(initial.tensor())) > torch.finfo(new).max:
        raise ConversionError(
            f"the state {initial.name!r} holds {peak:.3g}, beyond {dtype_label(new)}; drop convert_io"
        )
    return converted(initial, new)


def _retype_interface(entry: EntryPoint, rewriter: Rewriter, old: torch.dtype, new: torch.dtype) -> list[Op]:
    """Gives the casts that return the inputs to their old dtype."""

    def cast(b: Builder, value: Value, dtype: torch.dtype) -> Op:
        op = b.build("cast", value, dtype=dtype)
        rewriter.note(op, precision=dtype_label(new), precision_reason="inputs and outputs are to have it")
        return op

    graph, restorers = entry.graph, []
    graph.set_results(
        [
            cast(rewriter.appending(graph, (output.origin,)), result, new).result if result.dtype == old else result
            for output, result in zip(entry.outputs, graph.results, strict=True)
        ]
    )
    for argument in (one for one in graph.arguments if one.dtype == old):
        argument.type, readers = argument.type.with_dtype(new), list(argument.users)
        if first := next((user for user in readers if isinstance(user, Op)), None):
            restorers.append(cast(Builder(graph, first.origins, before=graph.first), argument, old))
            for reader in readers:
                reader.replace_operand(argument, restorers[-1].result)
    return restorers
