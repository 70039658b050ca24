"""Splits entry points into parts. Strategies only tag ops, and `cutter` turns the tags into parts. See `driver`."""
