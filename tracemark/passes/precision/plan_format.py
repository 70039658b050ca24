"""A plan as JSON. docs/precision.md describes the format."""

import base64
import difflib
import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tracemark.errors import ArtifactError, UsageError
from tracemark.passes.precision.choice import Calibration, Choice
from tracemark.passes.precision.formats import FLOATS, QUANTIZATIONS, check_name
from tracemark.passes.precision.policy import SELECTORS, Policy, Rule

_FORMAT = "tracemark precision plan"
_VERSION = 1
_LARGEST_PLAN = 1 << 30

_PLAN_KEYS = ("format", "version", "precision", "rules", "block_size", "convert_io", "accuracy", "ops")
_OP_KEYS = ("precision", "floats", "asked", "reason", "location", "input_peak", "output_peak", "means", "balance")


@dataclass(frozen=True, slots=True)
class Decision:
    choice: Choice
    asked: str
    """The precision that the policy wanted."""
    location: str


@dataclass(frozen=True, slots=True)
class PlanContents:
    policy: Policy
    decisions: Mapping[str, Decision]
    accuracy: str


def encode_plan(plan: PlanContents) -> str:
    """One line an op, so that plans compare and edit well."""
    policy = plan.policy
    head = {
        "format": _FORMAT,
        "version": _VERSION,
        "precision": policy.precision,
        "rules": [{"precision": rule.precision, **rule.selectors(), "force": rule.force} for rule in policy.rules],
        "block_size": policy.block_size,
        "convert_io": policy.convert_io,
        "accuracy": plan.accuracy,
    }
    ops = ",\n".join(f"  {json.dumps(key)}: {json.dumps(_encode(one))}" for key, one in plan.decisions.items())
    return (
        "{\n"
        + "".join(f' "{key}": {json.dumps(value)},\n' for key, value in head.items())
        + f' "ops": {{\n{ops}\n }}\n}}\n'
    )


def _encode(decision: Decision) -> dict[str, object]:
    choice = decision.choice
    fields: dict[str, object] = {
        "precision": choice.precision,
        **({"floats": choice.floats} if choice.quantization else {}),
    }
    fields |= {"asked": decision.asked, "reason": choice.reason, "location": decision.location}
    if seen := choice.calibration:
        vectors = {"means": seen.means, "balance": seen.balance}
        fields |= {"input_peak": seen.input_peak, "output_peak": seen.output_peak}
        fields |= {name: _encode_vector(vector) for name, vector in vectors.items() if vector is not None}
    return fields


def _encode_vector(vector: torch.Tensor) -> str:
    return base64.b64encode(vector.bfloat16().view(torch.int16).numpy().astype("<i2").tobytes()).decode()


def decode_plan(data: bytes | str, name: str) -> PlanContents:
    try:
        stored = json.loads(data) if len(data) <= _LARGEST_PLAN else None
    except (ValueError, RecursionError) as error:
        raise ArtifactError(f"{name} is not a precision plan: it is not whole JSON ({error})") from error
    if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
        raise ArtifactError(f"{name} is not a precision plan")
    if stored.get("version") != _VERSION:
        raise ArtifactError(f"{name} has format version {stored.get('version')!r}, and this Tracemark reads {_VERSION}")
    try:
        _check_keys(stored, _PLAN_KEYS)
        rules = [
            Rule(**_check_keys(rule, ("precision", *SELECTORS, "force"))) for rule in _field(stored, "rules", list)
        ]
        options = {"block_size": stored.get("block_size"), "convert_io": _field(stored, "convert_io", bool)}
        policy = Policy(_field(stored, "precision", str), rules, **options)  # type: ignore[arg-type]
        decisions = {key: _decode(key, fields) for key, fields in _field(stored, "ops", dict).items()}
        return PlanContents(policy, decisions, _field(stored, "accuracy", str))
    except (UsageError, ValueError, TypeError) as error:
        raise ArtifactError(f"{name} is not a valid precision plan: {error}") from error


def _decode(key: str, fields: Any) -> Decision:
    try:
        precision, reason = _field(_check_keys(fields, _OP_KEYS), "precision", str), _field(fields, "reason", str)
        if precision != "fp64":
            check_name(precision)
        choice = Choice(precision, reason)
        if precision in QUANTIZATIONS:
            floats = fields.get("floats", "fp32")
            if floats not in FLOATS:
                raise ValueError(f"floats must be one of: {', '.join(FLOATS)}")
            choice = Choice(floats, reason, precision, _decode_calibration(fields) if "input_peak" in fields else None)
        return Decision(choice, _field(fields, "asked", str), _field(fields, "location", str))
    except (UsageError, ValueError, TypeError) as error:
        raise ValueError(f"for the op {key}, {error}") from error


def _decode_calibration(fields: Mapping[str, Any]) -> Calibration:
    peaks = [_field(fields, name, int | float) for name in ("input_peak", "output_peak")]
    means, balance = (
        _decode_vector(_field(fields, name, str)) if name in fields else None for name in ("means", "balance")
    )
    if not all(0 <= peak < math.inf for peak in peaks) or (balance is not None and not (balance > 0).all()):
        raise ValueError("a peak or a balance is out of range")
    return Calibration(peaks[0], peaks[1], means, balance)


def _decode_vector(text: str) -> torch.Tensor:
    bits = np.frombuffer(base64.b64decode(text, validate=True), "<i2").astype(np.int16)
    if not (vector := torch.from_numpy(bits).view(torch.bfloat16).float()).isfinite().all():
        raise ValueError("a vector is not finite")
    return vector


def _check_keys(fields: Any, known: Collection[str]) -> Any:
    if not isinstance(fields, dict):
        raise ValueError(f"an object is expected, not {type(fields).__name__}")
    for key in (key for key in fields if key not in known):
        close = difflib.get_close_matches(key, known, 1)
        raise ValueError(f"the key {key!r} is unknown" + (f"; did you mean {close[0]!r}?" if close else ""))
    return fields


def _field(fields: Mapping[str, Any], key: str, kind: Any) -> Any:
    if not isinstance(fields.get(key), kind):
        raise ValueError(f"the key {key!r} is missing or has the wrong type")
    return fields[key]
