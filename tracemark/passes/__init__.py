"""Internal: passes over the IR, and the order they run in."""
