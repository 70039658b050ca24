"""Finds the way around an exported program, and names its flattened inputs and outputs."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, InputSpec, OutputKind
from torch.fx import Graph, GraphModule, Node

from tracemark.converter.fx.block_masks import block_nodes, is_transform_marker
from tracemark.converter.fx.torch_private import TRACING, TreeSpec
from tracemark.errors import UsageError
from tracemark.ir.module import claim_unique_name


def graphs_of(program: ExportedProgram) -> list[Graph]:
    """Return the program's own graph, and those of its regions and control flow."""
    return [module.graph for module in program.graph_module.modules() if isinstance(module, GraphModule)]


def placeholders(program: ExportedProgram) -> dict[Node, InputSpec]:
    """Return the program's placeholders in order, each with what the signature says of it."""
    nodes = (node for node in program.graph.nodes if node.op == "placeholder")
    return dict(zip(nodes, program.graph_signature.input_specs, strict=True))


def without_transforms(program: ExportedProgram) -> ExportedProgram:
    """Trace the program again if it uses `vmap` or its kin, and otherwise return it as it is.

    They leave markers that change the meaning of every op between them, so no node can be read alone. If torch cannot
    trace the program again, the importer refuses the markers at their line.
    """
    graphs = graphs_of(program)
    if {node for graph in graphs for node in graph.nodes if is_transform_marker(node)} - block_nodes(graphs):
        with TRACING, contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program = program.run_decompositions({})
    return program


@dataclass(frozen=True, slots=True)
class UserInput:
    """One flattened argument of `forward`. A constant one is *baked in*: the graph has its value, and no input."""

    keys: tuple[str, ...]
    """The argument's name and the keys inside it."""
    node: Node
    is_baked_in: bool

    @property
    def path(self) -> str:
        return "_".join(self.keys)


def user_inputs(program: ExportedProgram) -> list[UserInput]:
    inputs = [(spec.arg, node) for node, spec in placeholders(program).items() if spec.kind == InputKind.USER_INPUT]
    paths = _argument_paths(program) or [(node.name,) for _, node in inputs]
    return [
        UserInput(path, node, isinstance(argument, ConstantArgument))
        for path, (argument, node) in zip(paths, inputs, strict=True)
    ]


def _argument_paths(program: ExportedProgram) -> list[tuple[str, ...]] | None:
    signature, spec = program.module_call_graph[0].signature, program.call_spec.in_spec
    if not signature or not signature.forward_arg_names or spec is None:
        return None
    positional, keywords = spec.children()
    names = [*signature.forward_arg_names[: positional.num_children], *keywords.context]
    arguments = zip(names, [*positional.children(), *keywords.children()], strict=True)
    return [(name, *path) for name, argument in arguments for path in leaf_paths(argument)]


def output_paths(program: ExportedProgram) -> list[str]:
    """Return a name for each flattened output, including those that are None."""
    spec = program.call_spec.out_spec
    count = sum(output.kind == OutputKind.USER_OUTPUT for output in program.graph_signature.output_specs)
    paths = list(leaf_paths(spec)) if spec is not None else [(str(index),) for index in range(count)]
    return ["_".join(path if path and not path[0].isdigit() else ("output", *path)) for path in paths]


def leaf_paths(spec: TreeSpec) -> Iterator[tuple[str, ...]]:
    """Yield the keys that lead to each leaf of a structure."""
    if spec.is_leaf():
        yield ()
    for key, child in zip(_keys(spec), spec.children(), strict=True):
        yield from ((str(key), *path) for path in leaf_paths(child))


def _keys(spec: TreeSpec) -> Iterable[object]:
    # A dict's context is its keys, a named tuple's is its class, and a dataclass's holds a list of its fields.
    context = getattr(spec.context, "_fields", spec.context)
    for keys in (context, *context) if isinstance(context, list | tuple) else ():
        has_one_for_each = isinstance(keys, list | tuple) and len(keys) == spec.num_children
        if has_one_for_each and all(isinstance(key, str | int) for key in keys):
            return list(keys)
    return range(spec.num_children)


class FirstNames(tuple[str, ...]):
    """Names for as many values as there are names. Later values keep their default names."""


class UniqueNames:
    """Hands out distinct names: the caller's as given, and default ones with a suffix if need be."""

    def __init__(self, *chosen: Iterable[str] | None) -> None:
        self._taken: set[str] = set()
        for name in (name for names in chosen for name in names or ()):
            if not isinstance(name, str) or not name:
                raise UsageError(f"a name must be a non-empty string, not {name!r}")
            if name in self._taken:
                raise UsageError(f"the name {name!r} is given twice")
            self._taken.add(name)

    def unique(self, wanted: str) -> str:
        return claim_unique_name(wanted or "value", self._taken)

    def choose(self, option: str, given: Sequence[str] | None, defaults: Sequence[str]) -> list[str]:
        """Return the names that were given for an option, if there are as many as needed, or else the defaults."""
        if given is None:
            return [self.unique(name) for name in defaults]
        if isinstance(given, FirstNames):
            return [*given[: len(defaults)], *map(self.unique, defaults[len(given) :])]
        if len(given) != len(defaults):
            raise UsageError(
                f"{option} has {len(given)} names, but the program has {len(defaults)}: {', '.join(defaults)}"
            )
        return list(given)
