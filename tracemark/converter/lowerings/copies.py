"""Casts, copies and dropout: operators that keep the values."""

from typing import Any

import torch

from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.importer.promotion import Argument, as_tensor
from tracemark.ir import Value


@lowers(
    *("aten.alias", "aten.clone", "aten.contiguous", "aten.detach", "aten.detach_", "aten.requires_grad_"),
    *("aten.lift_fresh", "aten.lift_fresh_copy", "aten.alias_copy", "aten.detach_copy", "prims.clone", "prims.view_of"),
)
def same_values(b: LoweringBuilder, x: Value, *options: Any) -> Value:
    return x


@lowers("aten.to", "aten._to_copy", "aten.type_as", "prims.convert_element_type")
def to(b: LoweringBuilder, x: Value, dtype: torch.dtype | Value | None = None, copy: bool = False) -> Value:
    return b.cast(x, dtype.dtype if isinstance(dtype, Value) else dtype or x.dtype)


@lowers("aten.copy", "aten.fill", "prims.fill")
def overwrite(b: LoweringBuilder, x: Value, source: Argument) -> Value:
    value = as_tensor(b, source, x.dtype)
    # An assignment drops leading axes of size 1.
    return b.expand(b.reshape(value, value.shape[max(value.rank - x.rank, 0) :]), x.shape)


@lowers("aten.zero")
def zero(b: LoweringBuilder, x: Value) -> Value:
    return overwrite(b, x, 0)


@lowers(
    *("aten.dropout", "aten.feature_dropout", "aten.alpha_dropout", "aten.feature_alpha_dropout"),
    *("aten.dropout_", "aten.feature_dropout_", "aten.alpha_dropout_", "aten.feature_alpha_dropout_"),
)
def dropout(b: LoweringBuilder, x: Value, p: float, train: bool) -> Any:
    if not train or p == 0:
        return x
    warn_of_training(b, "dropout is active")
    return NotImplemented


def warn_of_training(b: LoweringBuilder, symptom: str) -> None:
    b.warn("training", f"{symptom}, so the model seems to be in training mode; call .eval() before exporting it")
