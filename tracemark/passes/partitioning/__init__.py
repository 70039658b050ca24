"""Splits entry points into parts. Strategies only tag ops; one cutter turns the tags into parts."""
