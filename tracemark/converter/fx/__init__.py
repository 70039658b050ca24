"""Reads exported graphs, operator schemas and torch's private state."""
