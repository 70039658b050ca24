"""Internal: safe file access, JSON, limits and threads. Nothing here knows about models."""
