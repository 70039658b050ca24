"""Assigns precisions: a user's policy becomes a plan, with a choice for each op. See `assignment`."""
