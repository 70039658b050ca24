"""Each module writes a build as one kind of artifact."""
