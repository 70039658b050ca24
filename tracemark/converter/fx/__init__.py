"""Reads exported graphs, operator schemas and torch's private state, for every stage of the converter."""
