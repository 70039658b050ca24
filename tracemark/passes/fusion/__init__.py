"""Recognition of computations that targets have one kernel for, or that can be done ahead of time."""
