"""What a test does when its machine lacks something."""

import os

import pytest


def unavailable(reason):
    """Skips the test. In CI, where a skip would hide that nothing was tested, it fails instead."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
