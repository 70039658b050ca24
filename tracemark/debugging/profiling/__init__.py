"""Implements `profile`, which finds where a model's time and memory go.

`kernel_events` reads an engine's profile, and `recognition` finds the ops behind its kernels. `charging` shares out
their time into the tables of `timings`, and `perfetto` writes it as a timeline.

`calls` gives each event the names of its tensors. From those, `work` counts arithmetic and traffic, and `liveness`
replays the run's allocations. `footprint` joins the replay to the weights of `owners`, in the tables of `memory`.
"""
