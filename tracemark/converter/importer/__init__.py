"""Walks an FX graph and builds IR, with the lowerings that it is given."""
