"""Turns an elementwise formula into a lowering, with eager's promotion around it."""

from collections.abc import Callable
from typing import TypeAlias

import torch

from tracemark.converter.lowering import Lowering, LoweringBuilder
from tracemark.converter.promotion import Argument, as_tensor, floating, result_dtype
from tracemark.ir import Builder, Value
from tracemark.ir.formulas.terms import Term

Formula: TypeAlias = Callable[..., Term]


def term(b: Builder, argument: Argument, dtype: torch.dtype) -> Term:
    """An argument in the precision that eager computes a result of `dtype` in."""
    return Term(b, as_tensor(b, argument, dtype)).widened()


def _apply(formula: Formula, b: LoweringBuilder, arguments: tuple[Argument, ...], dtype: torch.dtype) -> Value:
    result = formula(*(term(b, argument, dtype) for argument in arguments))
    return result.value if result.dtype == torch.bool else result.to(dtype).value


def on_numbers(formula: Formula) -> Lowering:
    """For a formula that takes real numbers of any dtype."""
    return lambda b, *arguments: _apply(formula, b, arguments, result_dtype(*arguments))


def on_floats(formula: Formula) -> Lowering:
    """For a formula before which integers become floats."""
    return lambda b, *arguments: _apply(formula, b, arguments, floating(result_dtype(*arguments)))
