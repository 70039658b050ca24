"""Fusions, which replace a group of ops with one that targets have a kernel for, or do its work ahead of time."""
