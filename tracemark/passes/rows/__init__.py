"""Proves that the rows of a batch are independent, and that their padding cannot reach an output."""
