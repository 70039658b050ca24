"""Gives work that is done several times one part, which several steps run.

A Python loop is traced once for each time round. So a cut at the denoiser of a diffusion model gives a part for every
timestep, and each would become an engine with its own copy of the weights. Such parts are seldom quite equal:

- The first also has the work that the others reuse, and may have what came before the loop. So parts that repeat a
  layer are first split into the work that they have in common and the rest.
- Each has its own constants, such as the timestep. Those become inputs, which one more part gives.

Before:

    def unet_1(x: float32[2, 8], text: float32[2, 8]):
        keys = tanh(text)
        t0 = linear(add(mul(x, 0.9), keys), weight)
        return {'unet_1_keys': keys, 'unet_1_output': t0}
    def unet_2(main_output: float32[2, 8], unet_1_keys: float32[2, 8]):
        t0 = linear(add(mul(main_output, 0.5), unet_1_keys), weight)
        return {'unet_2_output': t0}

After, with two steps that run `unet`:

    def unet_1_1(text: float32[2, 8]):
        return {'unet_1_keys': tanh(text)}
    def unet_constants():
        return {'unet_constants_1': 0.9, 'unet_constants_2': 0.5}
    def unet(x: float32[2, 8], unet_1_keys: float32[2, 8], unet_constant: float32[()]):
        t0 = linear(add(mul(x, unet_constant), unet_1_keys), weight)
        return {'unet_1_output': t0}
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import TypeAlias

from tracemark.ir import EntryPoint, Graph, Module, Op, Output, Rewriter
from tracemark.ir.constants import Constant
from tracemark.ir.module import claim_unique_name
from tracemark.passes.cleanup import remove_dead_code
from tracemark.passes.manager import Pass
from tracemark.passes.partitioning.by_capability import fallback_reasons
from tracemark.passes.partitioning.cutter import anchor_results, cut
from tracemark.passes.partitioning.matching import Structures
from tracemark.passes.partitioning.merging import Twin, merge_parts
from tracemark.passes.partitioning.names import as_identifier, rename, tensor_names
from tracemark.passes.partitioning.repeated_work import can_repeat, has_no_weights, repeated_work, site_of
from tracemark.signatures.signature import Step

_MOST_VARYING_ELEMENTS = 1 << 14
"""A larger constant is a weight, which is not worth handing to a part on every run."""

_Slot: TypeAlias = tuple[Op, int]
"""An op and the index of one of its operands."""


def merge_repeats(module: Module, rewriter: Rewriter) -> None:
    """Leave one part for each piece of work that several parts do with the same weights."""
    module.routes, rewriter.changed = module.all_routes(), True
    if tags := repeated_work(module):
        anchor_results(module, rewriter)
        cut(module, tags)
    for kept, twins in list(_equal_parts(module)):
        name = _common_name(module, [kept.name, *(twin.part.name for twin in twins)])
        rename(module, {kept.name: name}, {})
        _pass_constants_in(module, rewriter, kept, twins)
        merge_parts(module, rewriter, kept, twins)
        remove_dead_code(Module({name: kept}), rewriter)


MERGE_REPEATS = Pass("merge-repeats", merge_repeats)


def gives_only_constants(part: EntryPoint) -> bool:
    return not part.graph.arguments and all(op.kind in ("constant", "reshape") for op in part.graph)


class _Outlines(Structures):
    """A numbering that overlooks the values of constants which could be inputs. It reads no weight."""

    def _contents(self, op: Op) -> Hashable:
        return None if _may_vary(op) else op["value"]


def _may_vary(constant: Op) -> bool:
    """Return whether an input could take the constant's place. Kernels want weights and codes fixed."""

    def takes_input(user: object) -> bool:
        if not isinstance(user, Op) or user.graph is not constant.graph or user.regions or user.definition.unfolded:
            return False
        is_data = len(user.operands) > 1 and constant.result not in user.operands[1:]
        return is_data or has_no_weights(user) or user.kind == "gather"

    value = constant["value"]
    is_plain = value.numel <= _MOST_VARYING_ELEMENTS and value.type.dtype.itemsize > 1
    return is_plain and all(map(takes_input, constant.result.users))


def _equal_parts(module: Module) -> Iterator[tuple[EntryPoint, list[Twin]]]:
    """Yield each part that others equal, but for constants that one expression gave other values, with those others."""
    alike: dict[Hashable, list[EntryPoint]] = {}
    for part in filter(can_repeat, module.entry_points.values()):
        kinds = Counter(op.kind for op in part.graph if op.kind not in ("constant", "size"))
        if kinds and not gives_only_constants(part):
            alike.setdefault((frozenset(kinds.items()), bool(fallback_reasons(part))), []).append(part)
    for candidates in (parts for parts in alike.values() if len(parts) > 1):
        outlines = _Outlines([part.graph for part in candidates], module.states)
        by_outline: dict[frozenset[int], list[EntryPoint]] = {}
        for part in candidates:
            work = (op for op in part.graph if op.kind not in ("constant", "size"))
            by_outline.setdefault(frozenset(map(outlines.numbers.__getitem__, work)), []).append(part)
        for parts in by_outline.values():
            while parts:
                kept, *others = parts
                found = [(part, _as_twin(kept, part, outlines)) for part in others]
                parts = [part for part, twin in found if not twin]
                if twins := [twin for _, twin in found if twin]:
                    yield kept, twins


def _as_twin(kept: EntryPoint, part: EntryPoint, outlines: _Outlines) -> Twin | None:
    twin = Twin.of(kept, part, outlines)
    # Without Tracemark's runtime, only a part itself checks its conditions.
    if not twin or twin.conditions() != {condition.expression for condition in kept.conditions}:
        return None
    if any(op.attributes.get("message") != other.attributes.get("message") for op, other in twin.ops.items()):
        return None
    is_repeat = all(op.graph is kept.graph and site_of(op) == site_of(twin.ops[op]) for op, _ in _differences(twin))
    return twin if is_repeat else None


def _differences(twin: Twin) -> Iterator[_Slot]:
    """Yield the places in the kept part where the twin reads another constant."""
    for op, other in twin.ops.items():
        pairs = enumerate(zip(op.operands, other.operands, strict=True))
        yield from ((op, index) for index, (ours, theirs) in pairs if ours.constant != theirs.constant)


def _pass_constants_in(module: Module, rewriter: Rewriter, kept: EntryPoint, twins: Sequence[Twin]) -> None:
    """Give the parts an input for each constant that they differ in, and add a part that gives all the values."""
    varying = dict.fromkeys(slot for twin in twins for slot in _differences(twin))
    if not varying:
        return
    parts, taken = [kept, *(twin.part for twin in twins)], tensor_names(module)
    giver = EntryPoint(claim_unique_name(f"{kept.name}_constants", {*module.entry_points, *module.routes}), Graph(), [])
    given: dict[Constant, str] = {}
    passed: dict[str, list[str]] = {part.name: [] for part in parts}

    def give(constant: Constant, reader: Op) -> str:
        if constant not in given:
            given[constant] = claim_unique_name(as_identifier(f"{giver.name}_{len(given) + 1}"), taken)
            value = rewriter.appending(giver.graph, reader.origins[-1:]).constant(constant)
            giver.graph.set_results([*giver.graph.results, value])
            giver.outputs.append(Output(given[constant], reader.origins[-1]))
        return given[constant]

    # Places that have equal values in every run share an input.
    columns: dict[tuple[Constant, ...], list[list[_Slot]]] = {}
    for op, index in varying:
        slots = [(one, index) for one in (op, *(twin.ops[op] for twin in twins))]
        columns.setdefault(tuple(filter(None, (one.operands[index].constant for one, _ in slots))), []).append(slots)
    for constants, places in columns.items():
        name = claim_unique_name(as_identifier(f"{kept.name}_constant"), taken)
        for part, constant, own in zip(parts, constants, zip(*places, strict=True), strict=True):
            argument = part.graph.add_argument(constant.type, name)
            for op, index in own:
                op.set_operands(argument if n == index else one for n, one in enumerate(list(op.operands)))
            passed[part.name].append(give(constant, own[0][0]))
        for twin in twins:
            twin.arguments[kept.graph.arguments[-1]] = twin.part.graph.arguments[-1]
    _add_giver(module, giver, passed)


def _add_giver(module: Module, giver: EntryPoint, passed: Mapping[str, Iterable[str]]) -> None:
    """Run the part that gives constants before the first step that takes some, and add them to each step's inputs."""
    for name, route in module.routes.items():
        steps = [replace(step, inputs=(*step.inputs, *passed.get(step.part, ()))) for step in route.steps]
        if takers := [index for index, step in enumerate(steps) if step.part in passed]:
            steps.insert(takers[0], Step(giver.name, (), giver.output_names))
        module.routes[name] = replace(route, steps=tuple(steps))
    parts = list(module.entry_points.values())
    parts.insert(next(index for index, part in enumerate(parts) if part.name in passed), giver)
    module.entry_points = {part.name: part for part in parts}


def _common_name(module: Module, names: list[str]) -> str:
    """Return "unet" for "unet_1" and "unet_2", or for "a_unet" and "b_unet". Failing that, return the first name."""

    def common_end(direction: int) -> str:
        columns = zip(*(name.split("_")[::direction] for name in names), strict=False)
        return "_".join([words[0] for words in takewhile(lambda words: len(set(words)) == 1, columns)][::direction])

    taken = {*module.entry_points, *module.routes}
    return next((one for one in map(common_end, (1, -1)) if one[:1].isalpha() and one not in taken), names[0])
