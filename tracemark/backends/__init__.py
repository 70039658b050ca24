"""Internal: compiles a module for a target, and writes the result as an artifact."""
