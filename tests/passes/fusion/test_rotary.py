import pytest
import torch

from tests.helpers.parity import assert_matches, export, op_kinds
from tests.helpers.precision import at


def halves(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def neighbours(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def doubled(angles):
    return torch.cat([angles, angles], -1)


def by_tables(x, angles, turn=halves):
    return x * angles.cos() + angles.sin() * turn(x)


def by_halves(x, angles):
    first, second, cos, sin = *x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


TABLE = doubled(torch.randn(50, 4))
RECOGNISED = {
    "halves": lambda x, angles: by_tables(x, doubled(angles)),
    "neighbours": lambda x, angles: by_tables(x, angles.repeat_interleave(2, -1), neighbours),
    "stacked table": lambda x, angles: by_tables(x, torch.stack([angles, angles], -1).flatten(-2), neighbours),
    "one angle a pair": by_halves,
    "stored table": lambda x, angles: by_tables(x, TABLE[torch.arange(x.shape[2])]),
    "heads last": lambda x, angles: by_tables(x.transpose(1, 2), doubled(angles)[:, None]),
    "first features": lambda x, angles: torch.cat([by_tables(x[..., :4], doubled(angles[:, :2])), x[..., 4:]], -1),
    "last features": lambda x, angles: torch.cat([x[..., :4], by_tables(x[..., 4:], doubled(angles[:, :2]))], -1),
    "other rest": lambda x, angles: torch.cat([by_tables(x[..., :4], doubled(angles[:, :2])), x[..., 3:]], -1),
}
LOOKALIKES = {
    "different halves": lambda x, angles: by_tables(x, torch.cat([angles, -angles], -1)),
    "table for the other pairing": lambda x, angles: by_tables(x, doubled(angles), neighbours),
    "unsigned": lambda x, angles: by_tables(x, doubled(angles), lambda x: torch.cat([x[..., 4:], x[..., :4]], -1)),
    "uneven": lambda x, angles: by_tables(x, doubled(angles), lambda x: torch.cat([-x[..., 3:], x[..., :3]], -1)),
    "of another": lambda x, angles: by_tables(x, doubled(angles), lambda x: halves(x + 1)),
    "by head": lambda x, angles: by_tables(x, doubled(angles) * torch.arange(3)[:, None, None]),
    "stored, not doubled": lambda x, angles: by_tables(x, TABLE.cumsum(1)[torch.arange(x.shape[2])]),
}


@pytest.mark.parametrize("name", RECOGNISED | LOOKALIKES)
def test_rotations_are_recognised_and_lookalikes_left(name):
    trials = [(torch.randn(batch, 3, length, 8), torch.randn(length, 4)) for batch, length in ((2, 5), (1, 1), (3, 7))]
    program = assert_matches((RECOGNISED | LOOKALIKES)[name], *trials, dynamic=[(0, 2), (0,)])
    assert op_kinds(program).count("rotary_embedding") == (name in RECOGNISED)


@pytest.mark.parametrize(
    "turn",
    [
        lambda x, y, cos, sin: torch.cat([x * cos - y * sin, y * cos + x * sin]),
        lambda x, y, cos, sin: x * cos + torch.stack([(-y).reshape(1), x[:1]], -1).flatten() * sin,
    ],
    ids=["halves", "neighbours"],
)
def test_a_pair_with_a_scalar_member_is_left(turn):
    program = assert_matches(turn, (torch.randn(2), torch.randn(()), torch.randn(2), torch.randn(2)))
    assert "rotary_embedding" not in op_kinds(program)


class Rotating(torch.nn.Module):
    def __init__(self, is_stored):
        super().__init__()
        self.first, self.second, self.last = (torch.nn.Linear(64, 64) for _ in range(3))
        self.is_stored = is_stored
        self.frequencies = torch.nn.Buffer(torch.rand(16))
        self.cos, self.sin = map(torch.nn.Buffer, self.tables(torch.arange(100)))

    def tables(self, positions):
        angles = doubled(positions[:, None] * self.frequencies)
        return angles.cos(), angles.sin()

    def forward(self, x, positions):
        cos, sin = (self.cos[positions], self.sin[positions]) if self.is_stored else self.tables(positions)
        for layer in (self.first, self.second):
            x = layer(x).unflatten(-1, (2, 32)).transpose(1, 2)
            x = (x * cos + halves(x) * sin).transpose(1, 2).flatten(2)
        return self.last(x)


@pytest.mark.parametrize(
    ("is_stored", "precision", "expected"),
    [
        (False, "fp16", {"cos": "fp32", "sin": "fp32", "rotary_embedding": "fp16"}),
        (True, "int4", {"gather": "fp32", "rotary_embedding": "fp32", "quantized_linear": "int4"}),
    ],
)
def test_a_rotation_takes_a_low_precision_and_its_angles_do_not(is_stored, precision, expected):
    program = at(precision, export(Rotating(is_stored).eval(), (torch.randn(2, 5, 64), torch.arange(5))))
    found = {(op.kind, dict(op.notes)["precision"]) for op in program._module.graphs()[0] if op.kind in expected}
    assert found == set(expected.items())
