"""Long random histories of views, writes and reads, played on references and on real tensors side by side."""

import random

import pytest
import torch

from tracemark.converter.importer.aliasing import Reference
from tracemark.debuginfo.locations import Origin, Position
from tracemark.ir import Builder, Graph, TensorType, interpreter

MOVES = 80
NODE = torch.fx.Graph().call_function(torch.ops.aten.reshape.default)


def origin(name):
    return Origin("aten.test", name, "", "Test", (), Position.LINE)


def random_view(generator, b, tensor, value):
    """The same view of both. Reshaping may copy."""
    axis = generator.randrange(tensor.ndim)
    match generator.randrange(5):
        case 0:
            return tensor.transpose(axis, -1), b.swap_axes(value, axis, -1)
        case 1:
            start, size = generator.randrange(tensor.shape[axis]) // 2, tensor.shape[axis]
            return tensor.narrow(axis, start, size - start), b.slice(value, axis, start, size)
        case 2 if tensor.ndim > 1:
            return tensor.select(axis, 0), b.select(value, axis, 0)
        case 3 if tensor.ndim < 4:
            return tensor.expand(2, *tensor.shape), b.expand(value, (2, *value.shape))
    shape = (2, tensor.numel() // 2) if tensor.numel() % 2 == 0 else (tensor.numel(),)
    return tensor.reshape(shape), b.reshape(value, shape)


def steps_from(base, view):
    return [] if view is base else [*steps_from(base, view.op.operands[0]), view.op]


@pytest.mark.parametrize("seed", range(100))
def test_every_read_sees_every_earlier_write(seed):
    generator, start = random.Random(seed), torch.arange(48.0).reshape(2, 4, 6)
    b = Builder(Graph(), (origin("any"),))
    pairs = [(start.clone(), Reference(b.graph.add_argument(TensorType.of(start))))]
    want, reads = [], []
    for move in range(MOVES):
        tensor, reference = generator.choice(pairs[-generator.choice((2, MOVES)) :])
        action, value = generator.random(), reference.read(b)
        if action < 0.4:
            view, result = random_view(generator, b, tensor, value)
            shares = view.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr()
            pairs.append((view, reference.view(NODE, value, result, steps_from(value, result), shares.__bool__)))
        elif action < 0.8 and 0 not in tensor.stride():
            tensor.add_(100 + move)
            reference.write(b, b.add(value, 100 + move))
        else:
            want.append(tensor.clone())
            reads.append(value)
    b.graph.set_results([*reads, *(reference.read(b) for _, reference in pairs)])
    torch.testing.assert_close(list(interpreter.run(b.graph, [start])), [*want, *(tensor for tensor, _ in pairs)])


def test_a_write_that_reaches_its_base_late_keeps_its_own_origin():
    b = Builder(Graph(), (origin("view"),))
    whole = b.graph.add_argument(TensorType(torch.float32, (4, 6)))
    base, part = Reference(whole), b.slice(whole, 0, 1, 3)
    view = base.view(NODE, whole, part, [part.op], None)
    b.origins = (origin("write"),)
    view.write(b, b.neg(view.read(b)))
    b.origins = (origin("read"),)
    assert base.was_written
    assert base.read(b).op.origins == (origin("write"),)
