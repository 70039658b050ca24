"""The limits on a file's size and depth, which the manual lists. They may be raised, but never lowered."""

MIB = 1 << 20

LARGEST_TEXT = 256 * MIB
"""The bytes of a manifest, a plan, a config, an index of shards, a safetensors header or IR text."""
LARGEST_REPORT = 1024 * MIB
"""The bytes of a profile or a comparison."""
LARGEST_INDEX = 256 * MIB
LARGEST_DEBUG_TABLE = 256 * MIB
"""The bytes of a debug table once it is inflated."""
LARGEST_PACKED_FILES = 256 * MIB
"""The bytes of all the files inside an asset, such as its tokenizer."""
LARGEST_PICKLE = 1024 * MIB
LARGEST_EXPANSION = 1024 * MIB
"""The bytes of a checkpoint's tensor that repeats the elements it stores, as `expand` makes it."""

MOST_PARTS = 1 << 16
MOST_ITEMS = 1 << 21
"""The ops, frames or origins of a debug table; the entries of a checkpoint; the files of an archive."""
MOST_VALUES = 1 << 24
"""The strings or links of a debug table, and the values of a pickle. One that is shared counts each time."""
MOST_KEY_VALUES = 1 << 10
"""The values of a tuple that a pickle uses as a key."""
MOST_FIELDS = 1 << 22
"""The fields directly in one message of an ONNX model, such as a graph's nodes, weights and types."""
MOST_MODEL_FIELDS = 1 << 16
"""The top-level fields of an ONNX model. It keeps a file of another kind from being read to its end."""
MOST_AXES = 64
MOST_TERMS = 1 << 12
"""The terms of a size in IR text, once it is multiplied out."""

DEEPEST_JSON = 32
DEEPEST_NESTING = 100
"""The depth of an ONNX model's messages, and of a pickle's containers."""
DEEPEST_EXPRESSION = 200
LONGEST_EXPRESSION = 1 << 16


def check_size(subject: str, nbytes: int, largest: int) -> None:
    if nbytes > largest:
        raise ValueError(f"{subject} is over the limit of {largest // MIB:,} MiB")


def check_count(things: str, count: int, most: int) -> None:
    if count > most:
        raise ValueError(f"its {things} are over the limit of {most:,}")
