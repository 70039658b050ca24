"""Defines how users ask for precisions: a `Policy`, with its rules and its budget."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch

from tracemark.debuginfo.locations import Place, is_within
from tracemark.errors import UsageError
from tracemark.ir import Op
from tracemark.passes.precision.formats import FLOATS, check_name

_BLOCK_SIZES = (0, 16, 32, 64, 128)
_SELECTORS = ("entrypoint", "module", "kind", "line")


@dataclass(frozen=True)
class Rule:
    """An exception to a `Policy`: a precision for the ops that match every selector given. It needs at least one."""

    precision: str
    """The name of the precision, such as `"fp32"` or `"int8"`."""
    _: KW_ONLY
    entrypoint: str | None = None
    """Selects the ops of the entry point with this name."""
    module: str | None = None
    """Selects the ops of a module and its submodules, by a path or a glob such as `"*.head"`."""
    kind: str | None = None
    """Selects one kind of op, such as `"linear"`, `"conv"`, `"gather"` or `"attention"`."""
    line: str | None = None
    """Selects the ops with a line such as `"file.py:42"` or `"file.py:40-50"` anywhere in their call stack."""
    force: bool = False
    """Whether to apply the precision even to ops that are unsafe in it, which otherwise stay in fp32."""

    def __post_init__(self) -> None:
        check_name(self.precision)
        if not selectors_of(self) or not all(isinstance(text, str) for text in selectors_of(self).values()):
            raise UsageError(f"a rule needs a string for at least one of: {', '.join(_SELECTORS)}")
        if self.line is not None and Place.parse(self.line) is None:
            raise UsageError(f"{self.line!r} is not a place in the source, such as model.py:42 or model.py:40-50")
        _check_flag("force", self.force)

    def __str__(self) -> str:
        """Return the rule as the command line spells it."""
        selectors = (f"{name}={text}" for name, text in selectors_of(self).items())
        return ",".join([self.precision, *selectors, *(["force"] if self.force else [])])


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Bounds on how far the outputs for a `Policy`'s samples may be from the original model's. All given must hold."""

    min_cosine: float | None = None
    """The least mean cosine similarity that each float output's vectors, along the last axis, may have."""
    max_error: float | None = None
    """The largest absolute difference allowed or, with `metric`, the largest mean of that over the samples."""
    metric: Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor]], float] | None = None
    """A function that takes one sample's outputs and the expected ones, and returns an error."""

    def __post_init__(self) -> None:
        bounds = [bound for bound in (self.min_cosine, self.max_error) if bound is not None]
        if not bounds or not all(isinstance(bound, int | float) and math.isfinite(bound) for bound in bounds):
            raise UsageError("a budget needs a number for min_cosine, for max_error, or for both")
        if (self.min_cosine or 0) > 1 or (self.max_error or 0) < 0:
            raise UsageError("a cosine is at most 1, and an error at least 0")
        if self.metric is not None and (not callable(self.metric) or self.max_error is None):
            raise UsageError("a budget's metric is a function, and max_error is the bound on it")


@dataclass(frozen=True)
class Policy:
    """A request for precisions, to pass as `Converter.convert(precision=...)`."""

    precision: str
    """The precision of the ops that no rule matches, such as `"fp16"`, `"int8"` or `"int8-dynamic"`."""
    rules: Sequence[Rule] = ()
    """Other precisions for some of the ops. Of the rules that match an op, the last wins."""
    _: KW_ONLY
    samples: Sequence[Any] | Mapping[str, Sequence[Any]] = field(default=(), repr=False)
    """Inputs to measure on: a list of argument tuples or dicts by input name, or such lists by entry point.

    For a model from `huggingface.from_pretrained`, the list may instead hold texts, and `Path`s of text files.
    """
    budget: Budget | None = None
    """The accuracy to keep on the samples. As few ops as possible get a wider precision to meet it."""
    block_size: int | None = None
    """How many weights share a scale. By default 32 in int4 and 64 in int8, which also takes 0 for a whole row."""
    convert_io: bool = False
    """Whether float inputs, outputs and states take the precision too."""

    def __post_init__(self) -> None:
        check_name(self.precision)
        if not isinstance(self.rules, list | tuple) or not all(isinstance(rule, Rule) for rule in self.rules):
            raise UsageError("rules takes a list of tracemark.precision.Rule")
        # A change to the caller's list would get past these checks.
        object.__setattr__(self, "rules", tuple(self.rules))
        _check_flag("convert_io", self.convert_io)
        if not isinstance(self.samples, list | tuple | Mapping):
            raise UsageError(f"samples takes a list of argument tuples, not {type(self.samples).__name__}")
        if are_texts(self.samples) and not all(are_texts([one]) for one in self.samples):
            raise UsageError("samples takes either texts or arrays, not both")
        if not isinstance(self.budget, Budget | None) or (self.budget and not self.samples):
            raise UsageError("budget takes a tracemark.precision.Budget, and needs samples to measure on")
        if self.block_size is not None and (type(self.block_size) is not int or self.block_size not in _BLOCK_SIZES):
            raise UsageError(f"the block size must be one of {', '.join(map(str, _BLOCK_SIZES))}")
        precisions = {self.precision, *(rule.precision for rule in self.rules)}
        if self.block_size is not None and precisions.isdisjoint(("int8", "int4")):
            raise UsageError("only int8 and int4 have a block size")
        if self.convert_io and self.precision not in FLOATS:
            raise UsageError(f"convert_io needs one of {', '.join(FLOATS)} as the precision, not {self.precision}")


def are_texts(samples: Sequence[Any] | Mapping[str, Sequence[Any]]) -> bool:
    """Return whether a policy's samples are texts and text files, which the model's tokenizer must read."""
    return not isinstance(samples, Mapping) and any(isinstance(one, str | os.PathLike) for one in samples)


def parse_rule(text: str) -> Rule:
    """Parse a rule as the command line and `str(rule)` spell it."""
    precision, *fields = (field.strip() for field in text.split(","))
    pairs = [field.partition("=") for field in fields if field != "force"]
    if unknown := [name for name, equals, _ in pairs if name not in _SELECTORS or not equals]:
        raise UsageError(
            f"the rule {text!r} has {unknown[0]!r}; write it as in fp32,module=head with any of: "
            f"{', '.join(_SELECTORS)}, force"
        )
    return Rule(precision, **{name: value for name, _, value in pairs}, force="force" in fields)


def selectors_of(rule: Rule) -> dict[str, str]:
    return {name: getattr(rule, name) for name in _SELECTORS if getattr(rule, name) is not None}


def matches(rule: Rule, entrypoint: str, op: Op) -> bool:
    if rule.entrypoint not in (None, entrypoint) or rule.kind not in (None, op.kind):
        return False
    place = Place.parse(rule.line) if rule.line else None
    return any(
        is_within(origin.module_path, rule.module or "") and (not place or any(map(place.covers, origin.call_stack)))
        for origin in op.origins
    )


def _check_flag(name: str, value: object) -> None:
    # A plan stores the flag as it is, and reads back nothing but a bool.
    if not isinstance(value, bool):
        raise UsageError(f"{name} takes True or False, not {value!r}")
