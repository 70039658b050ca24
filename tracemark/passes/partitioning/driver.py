"""Runs the partitioning pass, which splits graphs into parts and gives each entry point a route through them.

This is `ByCut(["encoder", "head"])` on a model of those two modules.

Before:

    def main(x: float32[2, 8]):
        t0 = relu(x)
        t1 = tanh(t0)
        return {'output': t1}

After:

    def encoder(x: float32[2, 8]):
        t0 = relu(x)
        return {'encoder_output': t0}
    def head(encoder_output: float32[2, 8]):
        t0 = tanh(encoder_output)
        return {'output': t0}
    route('main', ..., step('encoder', ['x'], ['encoder_output']), step('head', ['encoder_output'], ['output']), ...)
"""

from collections.abc import Mapping, Sequence

from tracemark.errors import warn
from tracemark.ir import Module, Rewriter
from tracemark.passes.cleanup import remove_dead_code
from tracemark.passes.manager import Pass
from tracemark.passes.partitioning.cutter import anchor_results, cut
from tracemark.passes.partitioning.matching import Structures
from tracemark.passes.partitioning.merging import Twin, merge_parts
from tracemark.passes.partitioning.names import rename_as_asked
from tracemark.passes.partitioning.repeats import merge_repeats
from tracemark.passes.partitioning.tags import Strategy


def partition_pass(strategies: Sequence[Strategy], names: Mapping[str, str] | None = None) -> Pass:
    """Return the pass. Each strategy splits the parts that those before it left, so what they ensured still holds."""

    def run(module: Module, rewriter: Rewriter) -> None:
        module.routes, rewriter.changed = module.all_routes(), True
        for strategy in strategies:
            remove_dead_code(module, rewriter)
            anchor_results(module, rewriter)
            for tag, parts in cut(module, strategy._tag(module, rewriter)).items():
                if tag.shared:
                    _share(module, rewriter, parts)
        if strategies:
            merge_repeats(module, rewriter)
        rename_as_asked(module, names or {})
        for name, part in module.entry_points.items():
            for op in part.graph.walk():
                rewriter.note(op, partition=name)

    return Pass("partition", run)


def _share(module: Module, rewriter: Rewriter, names: list[str]) -> None:
    kept, *others = parts = [module.entry_points[name] for name in names]
    structures, twins = Structures([part.graph for part in parts], module.states), []
    for part in others:
        if twin := Twin.of(kept, part, structures):
            twins.append(twin)
        else:
            warn(f"the parts {kept.name!r} and {part.name!r} take different inputs, and so stay two")
    merge_parts(module, rewriter, kept, twins)
