"""Defines `Plan`, which gives a precision to every op, and its JSON form, which the manual describes."""

import base64
import json
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Self

import numpy as np
import torch

from tracemark.errors import UsageError
from tracemark.passes.precision.formats import (
    FLOATS,
    INT8_CACHE,
    QUANTIZATIONS,
    Calibration,
    Choice,
    Rounding,
    check_name,
)
from tracemark.passes.precision.policy import Policy, Rule
from tracemark.support.files import PathLike, map_file, path_text, replacing
from tracemark.support.json_files import DocumentFormat
from tracemark.support.terminal import escaped

_FORMAT = DocumentFormat("precision plan", 2, "a precision plan that can be used")
_WITHOUT_ROUNDING = replace(_FORMAT, version=1)
"""The format of a plan that names no rounding and no int8 cache, which earlier releases can therefore apply."""
_MOST_MODULES_LISTED = 3


@dataclass(frozen=True, slots=True)
class Decision:
    """One op's entry in a plan."""

    choice: Choice
    asked: str
    """The precision that the policy wanted."""
    location: str


@dataclass(frozen=True, slots=True)
class PlanContents:
    """The data behind a `Plan`. `decisions` has the keys that `named_ops` gives."""

    policy: Policy
    decisions: Mapping[str, Decision]
    accuracy: str


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """The precision that a conversion chose for every op. Print it to see what differs from the request, and why.

    `Program.precision_plan` gives one, and `Converter.convert(precision=plan)` applies it again without samples. A
    plan whose int4 codes were fitted to samples is refused there, since it does not hold those codes.
    """

    _contents: PlanContents

    def __post_init__(self) -> None:
        if not isinstance(self._contents, PlanContents):
            raise UsageError("a plan comes from Plan.load(path) or from program.precision_plan")

    def save(self, path: PathLike) -> None:
        """Write the plan to `path` as JSON."""
        with replacing(path) as file:
            file.write(encode_plan(self._contents).encode())

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a plan that `save` wrote to `path`."""
        return cls(decode_plan(map_file(path), path_text(path)))

    def __str__(self) -> str:
        """Count the ops in each precision, and list by source line those that did not get what was asked, and why."""
        counts = Counter(one.choice.precision for one in self._contents.decisions.values())
        lines = [", ".join(f"{count} op{'s' * (count > 1)} in {name}" for name, count in counts.most_common())]
        lines += [f"on the samples: {self._contents.accuracy}"] if self._contents.accuracy else []
        if fitted := sum(one.choice.is_compensated for one in self._contents.decisions.values()):
            lines.append(f"rounding is compensated on the samples in {fitted} of the {counts['int4']} in int4")
        groups: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for key, one in self._contents.decisions.items():
            if one.choice.precision != one.asked:
                module, _, kind = key.partition("/")[2].rpartition("#")[0].rpartition("/")
                groups[one.location, one.choice.precision][f"{kind}: {one.choice.reason}"].append(module)
        for (location, precision), reasons in sorted(groups.items(), key=lambda item: _in_source_order(item[0][0])):
            lines.append(f"{location}  {precision}")
            lines += [f"    {reason}{_listed(modules)}" for reason, modules in reasons.items()]
        return "\n".join(map(escaped, lines))


def encode_plan(plan: PlanContents) -> str:
    """Return the plan as JSON with one line for each op, so that plans compare and edit well."""
    policy = plan.policy
    options = policy.precision, tuple(policy.rules), policy.block_size, policy.convert_io
    encoded = {key: _encode_op(one) for key, one in plan.decisions.items()}
    format = (
        _FORMAT if any("rounding" in one or "cache_ranges" in one for one in encoded.values()) else _WITHOUT_ROUNDING
    )
    head = format.header | asdict(_StoredPlan(*options, plan.accuracy, {}))
    settings = "".join(f' "{key}": {json.dumps(value)},\n' for key, value in head.items() if key != "ops")
    ops = ",\n".join(f"  {json.dumps(key)}: {json.dumps(one)}" for key, one in encoded.items())
    return f'{{\n{settings} "ops": {{\n{ops}\n }}\n}}\n'


def decode_plan(data: memoryview | str, name: str) -> PlanContents:
    stored = _FORMAT.decode(_StoredPlan, data.encode() if isinstance(data, str) else data, name)
    try:
        policy = Policy(stored.precision, stored.rules, block_size=stored.block_size, convert_io=stored.convert_io)
        return PlanContents(policy, {key: _decode_op(key, one) for key, one in stored.ops.items()}, stored.accuracy)
    except (UsageError, ValueError) as error:
        raise _FORMAT.refusal(name, error) from error


@dataclass(frozen=True, slots=True)
class _StoredOp:
    precision: str
    asked: str
    reason: str
    location: str
    floats: str | None = None
    rounding: str | None = None
    input_peak: float | None = None
    output_peak: float | None = None
    weight_norm: float | None = None
    means: str | None = None
    balance: str | None = None
    cache_ranges: str | None = None


@dataclass(frozen=True, slots=True)
class _StoredPlan:
    precision: str
    rules: tuple[Rule, ...]
    block_size: int | None
    convert_io: bool
    accuracy: str
    ops: Mapping[str, _StoredOp]


def _encode_op(decision: Decision) -> dict[str, object]:
    choice, seen = decision.choice, decision.choice.calibration
    floats = choice.floats if choice.quantization else None
    rounding = choice.rounding if choice.has_rounding and choice.rounding is not Rounding.CLIPPED else None
    measured = (
        (seen.input_peak, seen.output_peak, seen.weight_norm, _to_text(seen.means), _to_text(seen.balance))
        if seen
        else ()
    )
    stored = _StoredOp(choice.precision, decision.asked, choice.reason, decision.location, floats, rounding, *measured)
    stored = replace(stored, cache_ranges=_to_text(choice.cache_ranges))
    return {key: value for key, value in asdict(stored).items() if value is not None}


def _to_text(vector: torch.Tensor | None) -> str | None:
    if vector is None:
        return None
    return base64.b64encode(vector.bfloat16().view(torch.int16).numpy().astype("<i2").tobytes()).decode()


def _decode_op(key: str, stored: _StoredOp) -> Decision:
    try:
        if stored.precision != "fp64":
            check_name(stored.precision)
        if stored.floats not in (None, *FLOATS):
            raise ValueError(f"floats must be one of: {', '.join(FLOATS)}")
        if stored.rounding not in (None, *Rounding):
            raise ValueError(f"rounding must be one of: {', '.join(Rounding)}")
        choice = Choice(stored.precision, stored.reason)
        if stored.precision in QUANTIZATIONS:
            calibration, rounding = _decode_calibration(stored), Rounding(stored.rounding or Rounding.CLIPPED)
            choice = Choice(stored.floats or "fp32", stored.reason, stored.precision, calibration, rounding)
        if stored.precision == INT8_CACHE:
            if (ranges := _from_text(stored.cache_ranges)) is None or not (ranges > 0).all():
                raise ValueError(f"{INT8_CACHE} needs positive ranges from samples")
            choice = Choice("fp32", stored.reason, cache_ranges=ranges)
    except (UsageError, ValueError) as error:
        raise ValueError(f"for the op {key}, {error}") from error
    return Decision(choice, stored.asked, stored.location)


def _decode_calibration(stored: _StoredOp) -> Calibration | None:
    if stored.input_peak is None or stored.output_peak is None or stored.weight_norm is None:
        return None
    means, balance = _from_text(stored.means), _from_text(stored.balance)
    if not all(0 <= peak < math.inf for peak in (stored.input_peak, stored.output_peak)):
        raise ValueError("a peak is out of range")
    if balance is not None and not (balance > 0).all():
        raise ValueError("the balance is not positive")
    return Calibration(stored.input_peak, stored.output_peak, stored.weight_norm, means, balance)


def _from_text(text: str | None) -> torch.Tensor | None:
    if text is None:
        return None
    bits = np.frombuffer(base64.b64decode(text, validate=True), "<i2").astype(np.int16)
    if not (vector := torch.from_numpy(bits).view(torch.bfloat16).float()).isfinite().all():
        raise ValueError("a vector is not finite")
    return vector


def _in_source_order(location: str) -> tuple[str, int, str]:
    name, _, line = location.rpartition(":")
    return name, len(line), line


def _listed(modules: list[str]) -> str:
    names = [name for name in dict.fromkeys(modules) if name]
    shown = names if len(names) <= _MOST_MODULES_LISTED else [f"{names[0]} and {len(names) - 1} more"]
    return f" ({', '.join(shown)})" if shown else ""
