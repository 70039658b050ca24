"""NumPy inside `forward`. While a model is traced, `tensor.numpy()` gives a stand-in that computes with torch.

`values` has the stand-ins for arrays and numbers, `ufuncs` and `functions` have what can be done with them, and
`boundary` has the ways into NumPy and out again.
"""

from tracemark.converter.capture.substitutes.numpy import boundary, functions, ufuncs  # noqa: F401
