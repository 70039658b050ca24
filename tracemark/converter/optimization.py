"""Optimises an imported module and assigns its precision. This is done once, whatever the target.

The passes cannot see the exported programs, so this module reads two things from them for the assignment: how samples
map to inputs, and the author's casts to float32, which do nothing in a float32 model and so leave no op in the IR.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node

from tracemark.converter.capture.call_stacks import WITHOUT_AUTOCAST_KEY
from tracemark.converter.fx.arrays import is_number_list, to_array, to_tensor
from tracemark.converter.fx.graphs import placeholders, user_inputs
from tracemark.converter.fx.torch_private import tree_leaves
from tracemark.converter.importer.origins import target_name
from tracemark.errors import InputError, UsageError
from tracemark.ir import Module
from tracemark.ir.interpreter import Tensors
from tracemark.passes.manager import PassManager
from tracemark.passes.pipeline import optimization_passes
from tracemark.passes.precision.assignment import Assignment
from tracemark.passes.precision.hazards import is_product
from tracemark.passes.precision.plan import Plan
from tracemark.passes.precision.policy import Policy, are_texts
from tracemark.runtime.inputs import InputChecker, cast_inputs
from tracemark.runtime.states import with_empty_states_sized
from tracemark.support.arrays import Array
from tracemark.support.files import PathLike

_CASTS_BACK = ("aten.type_as.default", "aten.to.other")

Precision: TypeAlias = str | Policy | Plan

Calls: TypeAlias = Sequence[tuple[str, Any]]
"""Samples in the order to run them, each after its entry point's name."""
EncodeTexts: TypeAlias = Callable[[Sequence[PathLike], Mapping[str, Collection[str]]], Calls]
"""A function that makes samples of texts, given the names of each entry point's inputs."""


def optimize(
    module: Module,
    programs: Mapping[str, ExportedProgram],
    precision: Precision | None,
    manager: PassManager,
    encode_texts: EncodeTexts | None = None,
) -> list[tuple[str, Tensors]]:
    """Run the passes on the module, and return the samples to check it on, as arguments of their entry points."""
    if not isinstance(precision, str | Policy | Plan | None):
        raise UsageError(f"precision takes a name such as 'fp16', a Policy or a Plan, not {precision!r}")
    assignment, samples = None, []
    if isinstance(precision, Plan):
        assignment = Assignment(precision._contents, (), {})
    elif precision is not None:
        policy = Policy(precision) if isinstance(precision, str) else precision
        samples = _sample_arguments(module, programs, _calls(module, policy.samples, encode_texts))
        assignment = Assignment(policy, samples, {name: _nodes_cast_to_float32(one) for name, one in programs.items()})
        # A decoder has trials of its own, which go through its cache as no one sample does.
        samples = [] if module.states and are_texts(policy.samples) else samples
    manager.run(module, optimization_passes(assignment))
    return samples


def _calls(
    module: Module, samples: Sequence[Any] | Mapping[str, Sequence[Any]], encode_texts: EncodeTexts | None
) -> Calls:
    names = list(module.entry_points)
    if not isinstance(samples, Mapping) and are_texts(samples):
        if encode_texts is None:
            raise UsageError("only a Hugging Face model has a tokenizer to read text with; give arrays as samples")
        inputs = {name: module.entry_points[name].input_names for name in names}
        return encode_texts(
            samples, {name: [one for one in inputs[name] if one not in module.states] for name in names}
        )
    if not isinstance(samples, Mapping):
        samples = {names[0]: samples} if len(names) == 1 or not samples else {"": samples}
    if not set(samples) <= set(names) or not all(isinstance(one, list | tuple) for one in samples.values()):
        raise UsageError(
            f"samples takes a list of samples, or for several entry points a dict of lists by: {', '.join(names)}"
        )
    if any(map(are_texts, samples.values())):
        raise UsageError("texts serve every entry point, so samples takes them as one list")
    return [(name, sample) for name, given in samples.items() for sample in given]


def _sample_arguments(
    module: Module, programs: Mapping[str, ExportedProgram], calls: Calls
) -> list[tuple[str, Tensors]]:
    """Check each sample against its entry point, and return that one's name with the interpreter's arguments."""
    bound: list[tuple[str, Tensors]] = []
    for name, sample in calls:
        signature = module.entry_points[name].signature()
        inputs = [one for one in signature.inputs if one.name not in module.states]
        checker = InputChecker(replace(signature, outputs=()), inputs)
        try:
            args, kwargs = ((), sample) if isinstance(sample, Mapping) else (_flattened(programs[name], sample), {})
            arrays = checker.check((), cast_inputs(list(checker.specs.values()), args, kwargs))
        except InputError as error:
            number = sum(earlier == name for earlier, _ in bound)
            raise InputError(f"sample {number} for {name!r} does not fit: {error}") from None
        bound.append((name, _entry_arguments(module, name, arrays)))
    return bound


def _entry_arguments(module: Module, name: str, arrays: Mapping[str, Array]) -> Tensors:
    """Return the arrays as tensors in the entry point's order, with each state at its initial value."""
    entry = module.entry_points[name]
    states = {one: to_array(module.states[one].tensor()) for one in entry.input_names if one not in arrays}
    arrays = {**arrays, **with_empty_states_sized(entry.signature(), arrays, states)}
    return tuple(to_tensor(arrays[one]) for one in entry.input_names)


def _flattened(program: ExportedProgram, sample: Any) -> list[Any]:
    """Flatten a sample, without any arguments of `forward` in it that the export baked in."""
    leaves, inputs = tree_leaves(sample, lambda one: one is not sample and is_number_list(one)), user_inputs(program)
    if len(leaves) not in (len(inputs), sum(not one.is_baked_in for one in inputs)):
        leaves = tree_leaves(sample)
    if len(leaves) != len(inputs):
        return leaves
    return [leaf for leaf, one in zip(leaves, inputs, strict=True) if not one.is_baked_in]


def _nodes_cast_to_float32(program: ExportedProgram) -> set[str]:
    """Return the FX nodes that stay float32 in a halved model: from a cast up to the next layer or `type_as`."""
    # Buffers are left out: a cast of position arithmetic is to the model's dtype, whichever that is.
    kinds = (InputKind.USER_INPUT, InputKind.PARAMETER)
    data = {node for node, spec in placeholders(program).items() if spec.kind in kinds and _is_float(node)}
    return {node.name for node in _mark_nodes(program.graph_module, data, set(), everything=False)}


def _mark_nodes(module: GraphModule, data: set[Node], wide: set[Node], everything: bool) -> set[Node]:
    """Add to `data` the nodes that depend on it, and to `wide` the float32 ones, which may be `everything`."""
    for node in (node for node in module.graph.nodes if node.op == "call_function"):
        name, inputs = target_name(node.target), node.all_input_nodes
        is_wide = everything or WITHOUT_AUTOCAST_KEY in node.meta.get("custom", {})
        # Positions that are counted from the length of a cache do not depend on its contents.
        if any(one in data for one in inputs) and not name.startswith("aten.sym_"):
            data.add(node)
        if bodies := [getattr(module, str(one.target)) for one in inputs if one.op == "get_attr"]:
            _mark_subgraphs(node, [body for body in bodies if isinstance(body, GraphModule)], data, wide, everything)
        elif is_product(name):
            factors = [one for one in inputs if _is_float(one)][-2:] if "addmm" in name else inputs[:2]
            wide.update([node] if is_wide or all(one in wide for one in factors) else [])
        elif _is_float(node) and name not in _CASTS_BACK:
            asks = node in data and torch.float32 in _named_dtypes(node) and _is_cast(name)
            wide.update([node] if is_wide or asks or any(one in wide for one in inputs) else [])
    return wide


def _mark_subgraphs(call: Node, bodies: list[GraphModule], data: set[Node], wide: set[Node], everything: bool) -> None:
    """Mark the nodes in a call's subgraphs. A region that turns autocast off is meant to be float32 throughout."""
    everything |= target_name(call.target).endswith("wrap_with_autocast") and not call.args[2]
    for body in bodies:
        operands = [one for one in call.all_input_nodes if one.op != "get_attr"]
        arguments = body.graph.find_nodes(op="placeholder", sort=False)
        for argument, operand in zip(arguments[::-1], operands[::-1], strict=False):
            for marked in (data, wide):
                marked.update([argument] if operand in marked else [])
        _mark_nodes(body, data, wide, everything)


def _is_cast(name: str) -> bool:
    """Return whether an op that names a dtype is a cast, unlike `to(device)`, `zeros_like` and their kin."""
    return name != "aten.to.dtype_layout" and "_like" not in name and ".new_" not in name


def _named_dtypes(node: Node) -> list[torch.dtype]:
    return [one for one in (*node.args, *node.kwargs.values()) if isinstance(one, torch.dtype)]


def _is_float(node: Node) -> bool:
    example = node.meta.get("val")
    examples = example if isinstance(example, list | tuple) else [example]
    return any(isinstance(one, torch.Tensor) and one.is_floating_point() for one in examples)
