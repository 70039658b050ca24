"""Tracemark as users install it. `python -m tests.installs` does so for real."""
