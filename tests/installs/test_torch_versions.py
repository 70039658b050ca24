"""The releases of torch that an install accepts, and the error for one that has moved a private name."""

import runpy

import pytest
import torch
from packaging.requirements import Requirement
from packaging.version import Version

from tests.installs.declarations import DEPENDENCIES, NEWEST_RUN, OLDEST_RUN
from tracemark import UsageError, __version__
from tracemark.converter.fx import torch_private
from tracemark.support.dependencies import TESTED_TORCH, naming_missing_packages

REMOVALS = {
    "cannot import name 'int_oo' from 'torch.utils._sympy.numbers'": "torch.utils._sympy.numbers.int_oo",
    "module 'torch' has no attribute '_sparse_sum'": "torch._sparse_sum",
    "'ShapeEnv' object has no attribute 'evaluate_sym_node'": (
        "torch.fx.experimental.symbolic_shapes.ShapeEnv.evaluate_sym_node"
    ),
}


def import_again(name):
    with naming_missing_packages(), naming_missing_packages():
        runpy.run_path(torch_private.__file__, run_name=name)


@pytest.mark.parametrize("version", ["2.11.0a0", "2.11.0", "2.13.0a0+abc", "2.13.0+cpu", "2.17.0.dev20270101", "3.0.0"])
def test_releases_and_the_builds_of_containers_are_accepted(version):
    assert version in Requirement(DEPENDENCIES["torch"]).specifier


@pytest.mark.parametrize("version", ["2.10.0a0+abc", "2.10.1"])
def test_an_earlier_release_is_not(version):
    assert version not in Requirement(DEPENDENCIES["torch"]).specifier


def test_the_error_names_the_releases_that_the_manual_does():
    ends = (Version(column["torch"]) for column in (OLDEST_RUN, NEWEST_RUN))
    assert tuple(f"{one.major}.{one.minor}" for one in ends) == TESTED_TORCH


@pytest.mark.parametrize("cause", REMOVALS)
def test_a_name_that_has_moved_gets_one_sentence(cause, monkeypatch):
    monkeypatch.delattr(REMOVALS[cause])
    with pytest.raises(UsageError) as raised:
        import_again("tracemark.private_names")
    assert isinstance(raised.value, ImportError)
    assert str(raised.value) == (
        f"Tracemark {__version__} does not work with torch {torch.__version__} ({cause}); "
        f"install a torch from {TESTED_TORCH[0]} to {TESTED_TORCH[1]}, or a later Tracemark"
    )


def test_the_same_failure_in_the_users_code_is_left_alone(monkeypatch):
    monkeypatch.delattr("torch._sparse_sum")
    with pytest.raises(AttributeError, match="_sparse_sum"):
        import_again("model")
