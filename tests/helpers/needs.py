"""What a test does when its machine lacks something, or when it needs more time than `make test` has."""

import os

import pytest


def unavailable(reason):
    """Skips the test. In CI, where a skip would hide that nothing was tested, it fails instead."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def swept_except(names, quick):
    """The names as parameters of a test. All but the quick ones are left to `make sweep`."""
    return [pytest.param(name, marks=() if name in quick else pytest.mark.sweep) for name in names]
