"""Implements `inspect`, which shows what an artifact holds.

`inspect` gathers the facts into an `Inspection`. `inventory` defines and prints that, with op lists from `listing`.
"""
