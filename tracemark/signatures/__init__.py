"""Internal: describes and validates what an entry point takes, returns and runs."""
