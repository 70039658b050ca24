"""Runs the graph of an unfinished trace on the example, to learn the value of a number that depends on the data."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Node, map_arg

from tracemark.converter.capture.tracing.graphs import GraphBuilder, Region
from tracemark.converter.fx.schemas import aten
from tracemark.converter.fx.torch_private import (
    DisableTorchFunction,
    disable_current_modes,
    no_python_dispatcher,
    storage_id,
)


class NoExampleValue(Exception):
    """The example does not give the value. The message says why."""


class ExampleValues:
    """Runs each node at most once, as long as nothing has to be undone. `given` has the value of each placeholder."""

    def __init__(self, builder: GraphBuilder, given: Mapping[Node, Any]) -> None:
        self._builder, self._given = builder, given
        self._values: dict[Node, Any] = {}
        self._written: list[tuple[Region, frozenset[int]]] = []

    def of(self, wanted: Node) -> Any:
        regions = self._builder.regions
        written = [(region, frozenset(region.written)) for region in regions if region.written]
        if written != self._written:
            # A tensor has to be copied before it is written to, and a closed region's writes have to be undone.
            self._values, self._written = {}, written
        storages = frozenset().union(*(storages for _, storages in written))
        with _running_eagerly():
            for region in regions:
                for node in region.graph.nodes:
                    if node not in self._values and node.op != "placeholder":
                        self._values[node] = self._run(region, node, storages)
            return self._value(wanted, storages)

    def _run(self, region: Region, node: Node, written: frozenset[int]) -> Any:
        if node.op == "get_attr":
            return region.bodies[str(node.target)]
        if node.target is aten._assert_scalar.default:
            return None
        args, kwargs = map_arg((node.args, node.kwargs), lambda one: self._value(one, written))
        try:
            return node.target(*args, **kwargs)  # type: ignore[operator]
        except Exception as error:
            raise NoExampleValue(f"{node.target} fails on the example: {error}") from error

    def _value(self, node: Node, written: frozenset[int]) -> Any:
        if node not in self._values:
            if node not in self._given:
                raise NoExampleValue("it changes from one step of a loop to the next")
            value = self._given[node]
            if isinstance(value, torch.Tensor):
                if value.is_meta:
                    raise NoExampleValue("the weights, which hold no data, would be needed to find its value")
                is_written = value.layout == torch.strided and storage_id(node.meta["val"]) in written
                # Batch norm writes to buffers without saying so.
                is_shared = isinstance(value, torch.nn.Parameter) and not is_written
                value = value.detach() if is_shared else value.detach().clone()
            self._values[node] = value
        return self._values[node]


def inputs_behind(node: Node, inputs: set[Node]) -> tuple[bool, bool]:
    """Return whether a node depends on any of the inputs at all, and whether it depends on their data."""
    seen, pending, is_reached = {node}, [node], False
    while pending:
        one = pending.pop()
        if one in inputs and isinstance(one.meta["val"], torch.Tensor):
            return True, True
        is_size = one.target is aten.sym_size.int and one.meta["val"].node.hint is not None
        is_reached = is_reached or is_size or one in inputs
        # A tensor also depends on what was written into its views, which are among its readers.
        writers = [user for user in one.users if _is_in_place_on(user, one)]
        for other in () if is_size else (*one.all_input_nodes, *writers):
            if other not in seen:
                seen.add(other)
                pending.append(other)
    return is_reached, False


def _is_in_place_on(user: Node, node: Node) -> bool:
    values = user.meta.get("val"), node.meta.get("val")
    is_dense = all(isinstance(one, torch.Tensor) and one.layout == torch.strided for one in values)
    return is_dense and storage_id(values[0]) == storage_id(values[1])  # type: ignore[arg-type]


@contextmanager
def _running_eagerly() -> Iterator[None]:
    with (
        disable_current_modes(),
        DisableTorchFunction(),
        no_python_dispatcher(),
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        torch.autocast("cpu", enabled=False),
    ):
        yield
