"""The names that a folder of TensorRT engines uses in its manifest."""

ENGINES = "tensorrt"
"""The manifest's format."""

ENGINE, SYMBOLS = "engine", "symbols"
"""The kinds of a part's files, which are also their roles and their suffixes."""
