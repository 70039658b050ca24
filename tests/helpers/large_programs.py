"""Exported programs of any size, in the shapes that tend to make a compiler quadratic.

Tracing 100,000 nodes takes minutes, so one step is exported and its nodes are repeated. Every step is called as
`x, outputs = step(x, shared, inputs)`: `x` runs from step to step, all steps read `shared`, and each has weights,
buffers, inputs and outputs of its own.
"""

import copy
from dataclasses import replace

import torch
from torch import nn
from torch.export import Dim
from torch.export.graph_signature import InputKind, TensorArgument
from torch.nn import functional
from torch.utils._pytree import tree_structure

import tracemark

WIDTH, HEADS = 16, 2


class Step(nn.Module):
    own_inputs = 0


class Transformer(Step):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 5 * WIDTH), nn.Linear(5 * WIDTH, WIDTH)

    def forward(self, x, shared, inputs):
        batch, length, _ = x.shape
        q, k, v = (one.view(batch, length, HEADS, -1).transpose(1, 2) for one in self.qkv(self.norm(x)).chunk(3, -1))
        weights = torch.softmax(q @ k.transpose(2, 3) * 0.25, -1)
        x = x + (weights @ v).transpose(1, 2).reshape(batch, length, WIDTH)
        normed = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        return x + self.down(functional.gelu(self.up(normed))), []


class WritesThroughViews(Step):
    """Each step's `x` is a view of the last one's."""

    def forward(self, x, shared, inputs):
        rows = x.view(-1, WIDTH)
        rows[:, :4].mul_(0.5)
        rows += rows.sin()
        return rows.view(x.shape), []


class Views(Step):
    """All the steps merge into one op, which has every node as an origin."""

    def forward(self, x, shared, inputs):
        return x.transpose(0, 1).clone().type_as(shared).transpose(0, 2).permute(1, 2, 0), []


class FanOut(Step):
    def forward(self, x, shared, inputs):
        return torch.maximum(x * shared, shared) - shared, []


class EqualSubexpressions(Step):
    def forward(self, x, shared, inputs):
        return x + (shared.sin() * 2).cos(), []


class InputsAndOutputs(Step):
    own_inputs = 1

    def forward(self, x, shared, inputs):
        return x + inputs[0], [inputs[0].relu(), inputs[0].clone()]


class States(Step):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(WIDTH))

    def forward(self, x, shared, inputs):
        self.total.add_(x.mean((0, 1)))
        return (x - self.total).tanh(), []


class Branches(Step):
    def forward(self, x, shared, inputs):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)).tanh(), []


STEPS = {
    "transformer": Transformer,
    "writes-through-views": WritesThroughViews,
    "views": Views,
    "fan-out": FanOut,
    "equal-subexpressions": EqualSubexpressions,
    "inputs-and-outputs": InputsAndOutputs,
    "states": States,
    "branches": Branches,
}


def exported_step(step):
    x, shared, *inputs = (torch.randn(3, 5, WIDTH) for _ in range(2 + step.own_inputs))
    sizes = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    with torch.no_grad():
        return tracemark.export(step, (x, shared, inputs), dynamic_shapes=(sizes, sizes, [sizes] * len(inputs)))


def grow(step, least_nodes):
    """A program that repeats an exported step until it has that many nodes."""
    program = _copy(step)
    graph, signature = program.graph, program.graph_signature
    *nodes, end = graph.nodes
    specs = dict(zip(nodes, signature.input_specs, strict=False))
    x, shared, *inputs = (node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT)
    body = nodes[len(specs) :]
    results = list(end.args[0])
    last, *outputs = results
    steps = 1
    while len(graph.nodes) < least_nodes:
        copies = {x: results[0], shared: shared}
        with graph.inserting_before(body[0]):
            copies |= {node: _add_input(program, node, specs[node], steps) for node in specs if node not in copies}
        with graph.inserting_before(end):
            for node in body:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        results[0] = copies[last]
        results += [copies[node] for node in outputs]
        steps += 1
    end.args = (tuple(results),)
    signature.output_specs = [replace(signature.output_specs[0], arg=TensorArgument(node.name)) for node in results]
    call = program.module_call_graph[0].signature
    call.in_spec = tree_structure(((x, shared, inputs * steps), {}))
    call.out_spec = tree_structure((last, results[1:]))
    return program


def _copy(step):
    program = copy.copy(step)
    program._graph_module = copy.deepcopy(step.graph_module)
    program._graph_signature = copy.deepcopy(step.graph_signature)
    program._module_call_graph = [
        replace(entry, signature=copy.copy(entry.signature)) for entry in step.module_call_graph
    ]
    program._state_dict = dict(step.state_dict)
    return program


def _add_input(program, like, spec, step):
    node, target = program.graph.node_copy(like), spec.target and f"steps.{step}.{spec.target}"
    if target:
        program.state_dict[target] = torch.randn_like(program.state_dict[spec.target]) / WIDTH
    program.graph_signature.input_specs.append(replace(spec, arg=TensorArgument(node.name), target=target))
    return node
