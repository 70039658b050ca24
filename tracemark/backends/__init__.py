"""Internal: the back ends, each of which turns a module into one kind of artifact."""
