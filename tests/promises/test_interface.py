import pkgutil
from importlib import import_module

import tracemark
from tests.promises.interface import MODULES, SNAPSHOT, interface


def test_the_interface_is_the_one_that_was_promised():
    """A line may be added, or gain an optional parameter at its end. None may go, since programs rely on each."""
    assert interface() == SNAPSHOT.read_text().splitlines(), "record additions with python -m tests.promises.interface"


def test_every_other_module_says_that_it_is_internal():
    names = {module.name for module in pkgutil.iter_modules(tracemark.__path__, "tracemark.")}.difference(MODULES)
    assert names
    assert [name for name in sorted(names) if not import_module(name).__doc__.startswith("Internal: ")] == []
