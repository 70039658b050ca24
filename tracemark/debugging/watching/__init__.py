"""Implements `check_finite`, `capture` and `find_first`, which look at the tensors inside one run.

`intermediates` hands the tensors to the user. `finiteness` shows each op to `harm`, which follows NaNs and infinities
to the outputs, and asks `non_finite` why each one arose.
"""
