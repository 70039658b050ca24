"""The entries that are known to be refused, not to export or to fail in an engine, and the page of operators."""

import textwrap
import tomllib
from pathlib import Path

LISTS = {
    "refused": Path(__file__).with_name("known_refusals.txt"),
    "unexported": Path(__file__).with_name("known_skips.txt"),
}
ENGINE_FAULTS = Path(__file__).with_name("known_engine_faults.toml")
FAULTS = ("wrong", "invalid", "crash")
LEFT_OUT = ("skip", "unexported")
PAGE = Path(__file__).parents[2] / "docs/reference/operators.md"

_INTRODUCTION = """\
# Supported operators

<!-- Written by `make conformance`. -->

This page lists the torch operators that convert, and those that are refused. [Semantics](semantics.md) has the limits
that apply to operators that convert. The [guide](../guides/converting.md#when-a-model-does-not-convert) says what to do
about a refusal, and [Lowerings](lowerings.md) shows how to add an operator.

The lists come from the database that PyTorch tests its own operators with. An *entry* in it is one operator, or one
variant of an operator, with sample inputs. Each entry is exported with four of its samples and converted to standard
ONNX. The file is checked with `onnx.checker`, run on ONNX Runtime, and compared with eager PyTorch.

An entry passes when every sample matches in dtype, shape and value. The tolerance is 1e-3 relative and 1e-4 absolute,
or 2e-2 in float16. An entry is left out if it is random, uninitialised or sparse, if it does not take the dtype, or if
`torch.export` refuses it. The column [Closer](#closer) counts entries that are more accurate than eager.
"""


_CLOSER = (
    "These do not pass, because eager's CPU kernel rounds more than the converted model does. They match, to the same "
    "tolerance, what eager gives in float64: "
)


def _wrapped(text):
    return textwrap.wrap(text, 120, break_long_words=False, break_on_hyphens=False)


def known(verdict):
    """The pairs of an entry's name and a dtype that are listed with that verdict."""
    rows = [line.split() for line in LISTS[verdict].read_text().splitlines() if not line.startswith("#")]
    return {(name, dtype) for name, *dtypes in rows for dtype in dtypes}


def engine_faults(engine, dtype):
    """The cause of each entry's failure that is the engine's own fault, by the entry's name."""
    faults = tomllib.loads(ENGINE_FAULTS.read_text()).get(engine, [])
    return {name: fault["cause"] for fault in faults for name in fault.get(dtype, [])}


def surprise(name, dtype, verdict, engine):
    """How a verdict on the default samples departs from the lists, if it does."""
    if verdict not in FAULTS and name in engine_faults(engine, dtype):
        return f"{name} in {dtype} has the verdict {verdict} in {engine}: take it out of {ENGINE_FAULTS.name}"
    if verdict in LISTS and (name, dtype) not in known(verdict):
        return f"{name} is newly {verdict} in {dtype}"
    for listed, path in LISTS.items():
        if verdict == "closer" and (name, dtype) in known(listed):
            return f"{name} in {dtype} is no longer {listed}, but it differs from eager"
        if verdict != listed and (name, dtype) in known(listed):
            return f"{name} in {dtype} has the verdict {verdict}: take it out of {path.name}"
    return None


def write_page(verdicts):
    """`verdicts[dtype][name]` is from a run of the whole database."""
    lines = [
        _INTRODUCTION,
        "| dtype | Share that pass | Pass | Refused | Closer | Wrong, invalid or crashed |",
        "|---" * 6 + "|",
    ]
    for dtype, results in verdicts.items():
        judged = [verdict for verdict in results.values() if verdict not in LEFT_OUT]
        counts = [judged.count(verdict) for verdict in ("pass", "refused", "closer")]
        cells = [dtype, f"{counts[0] / len(judged):.1%}", *counts, len(judged) - sum(counts)]
        lines.append(f"| {' | '.join(map(str, cells))} |")

    def dtypes(name, verdict):
        return [dtype for dtype, results in verdicts.items() if results[name] == verdict]

    names = sorted(next(iter(verdicts.values())), key=str.lower)
    lines += ["", "## Refused", "", "For some or all of their arguments.", "", "| Entry | In |", "|---|---|"]
    lines += [f"| `{name}` | {', '.join(dtypes(name, 'refused'))} |" for name in names if dtypes(name, "refused")]
    closer = [f"`{name}` ({', '.join(dtypes(name, 'closer'))})" for name in names if dtypes(name, "closer")]
    lines += ["", "## Closer", "", *_wrapped(_CLOSER + ", ".join(closer) + ".")]
    supported = ", ".join(f"`{name}`" for name in names if dtypes(name, "pass") and not dtypes(name, "refused"))
    lines += ["", "## Supported", "", *_wrapped(supported)]
    PAGE.write_text("\n".join(lines) + "\n")
