"""State outside a module's attributes is refused if a result depends on it, and otherwise converts."""

import itertools
import random
from random import uniform

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim

from tests.helpers.parity import assert_program_matches
from tracemark import ConversionError, Converter

CALLS, SEEN, SCALES = 0, [], {"n8": 5.0}


def convert(forward):
    members = {"steps": itertools.count(), "generator": np.random.default_rng(0)}
    module = type("Net", (nn.Module,), {"forward": forward, "calls": 0})()
    vars(module).update(members)
    converter = Converter().add_pytorch_module(module, (torch.ones(4, 3),), dynamic_shapes=({0: Dim.AUTO},))
    return module, converter.convert()


def count():
    global CALLS
    CALLS += 1  # here
    return CALLS


def on_the_class(self, x):
    type(self).calls += 1  # here
    return x * (self.calls > 10)


def in_a_list(self, x):
    SEEN.append(1)  # here
    return x * (len(SEEN) > 10)


def in_a_closure():
    calls = 0

    def forward(self, x):
        nonlocal calls
        calls += 1  # here
        return x * (calls > 10)

    return forward


def by_a_named_key(self, x):
    key = "n" + str(x.shape[0])  # here
    return x * 2 if key in SCALES else x + 1


DEPENDENT = {
    "global": lambda self, x: x * (count() > 10),
    "class": on_the_class,
    "list": in_a_list,
    "closure": in_a_closure(),
    "iterator": lambda self, x: x * (next(self.steps) > 10),  # here
    "random": lambda self, x: x * (random.random() < 0.01),  # here
    "imported random": lambda self, x: x * (uniform(0, 1) < 0.01),  # here
    "numpy": lambda self, x: x * bool(np.random.rand() < 0.01),  # here
    "generator": lambda self, x: x * bool(self.generator.random() < 0.01),  # here
    "size as a key": lambda self, x: x * SCALES.get(f"n{x.shape[0]}", 1.0),  # here
    "size as a named key": by_a_named_key,
}


@pytest.mark.parametrize("forward", DEPENDENT.values(), ids=DEPENDENT)
def test_a_result_that_depends_on_it_is_refused_with_the_line(forward):
    with pytest.raises(ConversionError, match=r"(?s)test_outside_state\.py:\d+.*# here"):
        convert(forward)
    assert (CALLS, SEEN) == (0, [])


def harmless(self, x):
    count()
    self.step, chance = next(self.steps), np.random.uniform()
    message = f"the shape is {x.shape}"
    torch._assert(x.shape[1] == 3, f"{message}, with {x.shape[0]} rows")
    return x + 1 if self.training is None and chance < 0.5 else x * np.sqrt(2)


def test_what_no_result_depends_on_converts(monkeypatch):
    monkeypatch.setitem(globals(), "CALLS", 0)
    module, program = convert(harmless)
    assert_program_matches(program, module, [(torch.randn(8, 3),)])


def after_an_empty_write(self, x):
    x[:0] = 1
    return x + self.__dict__.setdefault("first", x.sum())  # here


def beside_a_loop(self, x):
    self.calls += 1  # here
    _, y = torch.while_loop(lambda n, y: n < 3, lambda n, y: (n + 1, y * 2), (torch.tensor(0), x))
    return y * (self.calls > 10)


@pytest.mark.parametrize("forward", [after_an_empty_write, beside_a_loop])
def test_an_attribute_is_refused_whatever_else_the_module_does(forward):
    with pytest.raises(ConversionError, match=r"(?s)changes the attribute.*# here"):
        convert(forward)


def test_a_library_that_forward_names_is_left_alone():
    module, program = convert(lambda self, x: transformers.activations.gelu_new(x))
    assert_program_matches(program, module, [(torch.randn(8, 3),)])
