"""Internal: source locations, debug records, and the lookup of source files."""
