"""Back ends: each turns a module into one kind of artifact."""
