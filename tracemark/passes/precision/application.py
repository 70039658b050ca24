"""Applies choices to a module: wrap each op in casts, then let the casts between neighbours cancel.

Cancelling builds no ops, so each op keeps its own origins and does not collect those of the ops before it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import torch

from tracemark.ir import Builder, EntryPoint, Module, Op, Rewriter, Value
from tracemark.ir.constants import Constant
from tracemark.passes.precision.choice import Choice
from tracemark.passes.precision.formats import FLOATS, dtype_label
from tracemark.passes.precision.forms import FormBuilder, converted
from tracemark.passes.precision.survey import Site, float_dtype

AS_WRITTEN = "the model computes it so"


def apply_choices(
    module: Module,
    rewriter: Rewriter,
    choices: Mapping[Op, Choice],
    block_size: int | None = None,
    interface: tuple[torch.dtype, torch.dtype] | None = None,
) -> None:
    """`interface` is the dtype that inputs, outputs and states are to leave, and the one they are to take."""
    forms = FormBuilder(block_size, gathered_weights(choices), _read_in_several_dtypes(module, choices))
    restorers: list[Op] = []

    def retype(choice: Choice, b: Builder, op: Op) -> Sequence[Value]:
        results = []
        for old, new in zip(op.results, forms.build(b, op, op.operands, choice), strict=True):
            results.append(b.cast(new, old.dtype))
            if results[-1] is not new:
                new.holds = old.holds
                restorers.append(b.before.previous)  # type: ignore[union-attr, arg-type]
        return results

    for op, choice in choices.items():
        floats = {"floats": choice.floats} if choice.floats != "fp32" and choice.reason != AS_WRITTEN else {}
        rewriter.note(op, precision=choice.precision, precision_reason=choice.reason, **floats)
    for op, choice in choices.items():
        if op.graph and (choice.quantization or choice.floats != dtype_label(float_dtype(op) or torch.float32)):
            rewriter.rewrite(op, partial(retype, choice))
    if interface:
        module.states = {name: _retyped(initial, *interface) for name, initial in module.states.items()}
        for entry in module.entry_points.values():
            restorers += _retype_interface(entry, rewriter, *interface)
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


def _retyped(initial: Constant, old: torch.dtype, new: torch.dtype) -> Constant:
    return converted(initial, new) if initial.type.dtype == old else initial


def _retype_interface(entry: EntryPoint, rewriter: Rewriter, old: torch.dtype, new: torch.dtype) -> list[Op]:
    """Gives the casts that return the inputs to their old dtype."""
    graph, casts = entry.graph, []
    results = [
        rewriter.appending(graph, (output.origin,)).cast(result, new) if result.dtype == old else result
        for output, result in zip(entry.outputs, graph.results, strict=True)
    ]
    casts += [result.op for result, was in zip(results, graph.results, strict=True) if result is not was and result.op]
    graph.set_results(results)
    restorers = []
    for argument in (one for one in graph.arguments if one.dtype == old):
        readers = [user for user in argument.users if isinstance(user, Op)]
        argument.type = argument.type.with_dtype(new)
        if readers:
            restored = Builder(graph, readers[0].origins, before=graph.first).cast(argument, old)
            for reader in [user for user in argument.users if user is not restored.op]:
                reader.set_operands([restored if one is argument else one for one in reader.operands])
            restorers += [restored.op] if restored.op else []
    for cast in (*casts, *restorers):
        rewriter.note(cast, precision=dtype_label(new), precision_reason="inputs and outputs are to have it")
    return restorers


def note_the_rest(module: Module, rewriter: Rewriter, own: torch.dtype) -> None:
    """Give a precision and a reason to each op that has none."""
    for op in (op for graph in module.graphs() for op in graph.walk() if not op.notes):
        dtype = float_dtype(op) or next((one.dtype for one in (*op.operands, *op.results)), torch.int64)
        floats = {"floats": dtype_label(own)} if dtype == own != torch.float32 else {}
        reason = AS_WRITTEN if dtype.is_floating_point else "it computes no floats"
        rewriter.note(op, precision=dtype_label(dtype), precision_reason=reason, **floats)
