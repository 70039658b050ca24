"""Internal: the passes that transform the IR. Start at `pipeline.py`, which gives the order they run in."""
