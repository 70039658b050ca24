"""The entries that are known to be refused or not to export, and the page of supported operators."""

import textwrap
from pathlib import Path

LISTS = {
    "refused": Path(__file__).with_name("known_refusals.txt"),
    "unexported": Path(__file__).with_name("known_skips.txt"),
}
LEFT_OUT = ("skip", "unexported")
PAGE = Path(__file__).parents[2] / "docs/reference/operators.md"

_INTRODUCTION = """\
# Supported operators

<!-- Written by `make conformance`. -->

Each entry of PyTorch's operator database is exported with four of its samples, converted to standard ONNX, checked
with `onnx.checker`, and run on ONNX Runtime against eager. An entry passes when every sample matches in dtype, shape
and value (within 1e-3 relative and 1e-4 absolute; 2e-2 in float16). Entries that are random, uninitialised or sparse,
that do not take the dtype, or that `torch.export` refuses are left out. [Semantics](semantics.md) has the limits that
apply to operators that pass, and [Extending](extending.md) shows how to add one.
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


def surprise(name, dtype, verdict):
    """How a verdict on the default samples departs from the lists, if it does."""
    if verdict in LISTS and (name, dtype) not in known(verdict):
        return f"{name} is newly {verdict} in {dtype}"
    for listed, path in LISTS.items():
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
