"""Calls a module, or the graph exported from it, in a dry run at chosen sizes."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import tree_leaves, tree_unflatten

from tracemark.converter.capture.dry_run import DryRun, Terms
from tracemark.converter.capture.module_state import restoring
from tracemark.converter.exported_graphs import placeholders
from tracemark.converter.fx.interface import user_inputs

Sizes: TypeAlias = Mapping[str, int]
"""By the name of torch's symbol. A size that is left out is the example's."""

Outcome: TypeAlias = Hashable | None
"""The terms of all that a call returns and writes. None if the call fails."""


class Rehearsal:
    """Outcomes from one rehearsal are equal when their calls compute the same thing."""

    def __init__(self, module: nn.Module, program: ExportedProgram) -> None:
        self.module, self.program = module, program
        self.tensors: dict[str, Any] = {**program.constants, **program.state_dict}
        self._terms: Terms = {}
        self._buffer_names = [name for name, _ in module.named_buffers(remove_duplicate=False)]

    def new_run(self) -> DryRun:
        return DryRun(self._terms)

    def module_call(self, sizes: Sizes) -> Outcome:
        """The outcome of the module's first call. The module is left as it was."""
        with restoring(self.module):
            return self.call_module(self.new_run(), sizes, 0)

    def graph_call(self, sizes: Sizes) -> Outcome:
        return self._call(self._run_graph, self.new_run(), sizes, 0)

    def call_module(self, run: DryRun, sizes: Sizes, number: int) -> Outcome:
        """One of a series of calls, whose `number` gives it its own inputs. Attributes stay as it sets them."""
        return self._call(self._run_module, run, sizes, number)

    def _call(self, function: Callable[[list[Any]], Any], run: DryRun, sizes: Sizes, number: int) -> Outcome:
        try:
            with run.running():
                inputs = self._inputs(run, sizes, number)
                results = tree_leaves(function(inputs))
                buffers = dict(self.module.named_buffers(remove_duplicate=False))
                # A module can assign a buffer where its graph writes into it.
                others = (one for name, one in self.tensors.items() if name not in self._buffer_names)
                kept = [*map(buffers.get, self._buffer_names), *others]
                return run.term([results, inputs, kept]), tuple(run.numbers_read)
        except Exception:
            return None

    def _run_module(self, inputs: list[Any]) -> Any:
        args, kwargs = tree_unflatten(inputs, self.program.call_spec.in_spec)
        return self.module(*args, **kwargs)

    def _run_graph(self, inputs: list[Any]) -> list[Any]:
        given, specs = iter(inputs), placeholders(self.program).values()
        operands = [next(given) if one.kind == InputKind.USER_INPUT else self.tensors[str(one.target)] for one in specs]
        results = zip(self.program.graph_module(*operands), self.program.graph_signature.output_specs, strict=True)
        return [result for result, spec in results if spec.kind == OutputKind.USER_OUTPUT]

    def _inputs(self, run: DryRun, sizes: Sizes, number: int) -> list[Any]:
        def size(one: Any) -> Any:
            if not isinstance(one, torch.SymInt):
                return one
            examples, expression = one.node.shape_env.backed_var_to_val, one.node.expr
            return int(expression.subs({key: sizes.get(key.name, examples[key]) for key in expression.free_symbols}))

        inputs = []
        for one, example in zip(user_inputs(self.program), tree_leaves(self.program.example_inputs), strict=True):
            traced = one.node.meta.get("val")
            if isinstance(traced, torch.Tensor):
                inputs.append(run.input((number, one.path), example, list(map(size, traced.shape))))
            else:
                inputs.append(size(traced) if isinstance(traced, torch.SymInt) else example)
        return inputs
