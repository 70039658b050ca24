"""Turns an elementwise formula into a lowering, with eager's promotion around it."""

from collections.abc import Callable
from typing import TypeAlias

import torch

from tracemark.converter.importer.lowering import Lowering, LoweringBuilder
from tracemark.converter.importer.promotion import Argument, as_tensor, floating, result_dtype
from tracemark.ir import Builder, Value
from tracemark.ir.formulas.terms import Term
from tracemark.ir.types import is_half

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


def on_unrounded_numbers(formula: Formula) -> Lowering:
    """Like `on_numbers`, for an op in which eager keeps a number at float32 beside a 16-bit tensor."""

    def lowering(b: LoweringBuilder, *arguments: Argument) -> Value:
        dtype = result_dtype(*arguments)
        return b.cast(_apply(formula, b, arguments, torch.float32 if is_half(dtype) else dtype), dtype)

    return lowering


def on_floats(formula: Formula) -> Lowering:
    """For a formula before which integers become floats."""
    return lambda b, *arguments: _apply(formula, b, arguments, floating(result_dtype(*arguments)))
