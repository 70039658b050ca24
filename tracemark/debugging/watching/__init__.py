"""`check_finite`, `capture` and `find_first`: the tensors inside one run."""
