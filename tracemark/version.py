"""Internal: users read `tracemark.__version__`."""

VERSION = "0.1.0"
