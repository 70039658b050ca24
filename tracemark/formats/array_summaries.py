"""The figures that stand for an array in a report."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def summarize(array: NDArray[Any]) -> dict[str, Any]:
    """The figures are of the finite elements, and None when there are none."""
    finite = array[np.isfinite(array)].astype(np.float64)
    figures = {name: float(getattr(finite, name)()) if finite.size else None for name in ("min", "mean", "max")}
    return {"dtype": str(array.dtype), "shape": list(array.shape), **figures, "not_finite": array.size - finite.size}


def describe_array(name: str, array: NDArray[Any]) -> str:
    """Its summary, on one line."""
    summary = summarize(array)
    figures = "".join(f"  {key} {summary[key]:.6g}" for key in ("min", "mean", "max") if summary[key] is not None)
    warning = f"  {summary['not_finite']} not finite" if summary["not_finite"] else ""
    return f"{name}: {summary['dtype']}{summary['shape']}{figures}{warning}"
