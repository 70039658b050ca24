"""Reads and writes the `.tmk` container."""
