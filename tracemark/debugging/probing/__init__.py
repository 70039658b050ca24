"""Runs an artifact one op at a time, for watching and comparing."""
