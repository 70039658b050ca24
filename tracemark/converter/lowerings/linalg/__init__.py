"""Dense linear algebra on batches of small real matrices, as loops that handle one row or column a step."""

from tracemark.converter.lowerings.linalg import exponential, ldl, lu, qr, spectral, triangular  # noqa: F401
