"""Implements `profile`, which finds where a model's time goes.

`kernel_events` reads an engine's profile, and `recognition` finds the ops behind its kernels. `charging` shares out
their time into the tables of `timings`, and `perfetto` writes it as a timeline.
"""
