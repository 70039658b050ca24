"""Unpickles without importing or calling anything that the pickle names, in bounded time and memory."""

import pickle
from collections.abc import Callable, Iterable
from functools import cache
from typing import IO, Any, ClassVar, NamedTuple

import torch

from tracemark.checkpoints.parsing import counts
from tracemark.support.limits import DEEPEST_NESTING, MOST_AXES, MOST_KEY_VALUES, MOST_VALUES, check_count

_FRAME_LENGTH_BYTES = 8
_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_STORAGE_DTYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
    "ComplexDouble": torch.complex128,
    "ComplexFloat": torch.complex64,
    "Untyped": torch.uint8,
}
_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": lambda pairs=(): _ordered_dict(pairs),
    "collections.defaultdict": lambda *factory: _Dict(),
    # torch.save's protocol has no opcode for bytes.
    "_codecs.encode": lambda text, latin1: str.encode(text, "latin1"),
    "__builtin__.bytes": lambda: b"",
    "torch.Size": lambda sizes: tuple(sizes[: MOST_AXES + 1]),
    "torch._utils._rebuild_tensor": lambda *given: _tensor(given),
    "torch._utils._rebuild_tensor_v2": lambda *given: _tensor(given[:4], None, *given[6:]),
    "torch._utils._rebuild_tensor_v3": lambda *given: _tensor(given[:4], *given[6:]),
    "torch._utils._rebuild_parameter": lambda tensor, *rest: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *rest: tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda tensor, *rest: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, subclass, arguments, state: rebuild(*arguments),
}
"""What is called in place of each class or function that a pickle may name."""


class Opaque:
    """A stand-in for an object of an unknown class, or an unknown function's result. It only keeps what it is given."""

    kind = ""
    state: Any = None
    items: dict[Any, Any]
    """The object's items, if its class derives from dict."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Opaque":
        self = super().__new__(cls)
        self.items = {}
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> "Opaque":
        return self

    def _ignore(self, *items: Any) -> None:
        pass

    append = extend = add = _ignore

    def __repr__(self) -> str:
        return f"<{self.kind}>"


class Storage(NamedTuple):
    key: str
    dtype: torch.dtype | type[Opaque]


class SavedTensor(NamedTuple):
    """A tensor as a pickle describes it: a view of the storage that has this key."""

    storage: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


def check_tree(root: Any) -> None:
    """Raise ValueError unless the containers in an unpickled value are few and shallow enough to walk."""
    _check_extent(root, _children)


def check_keys(keys: Iterable[Any]) -> None:
    """Raise ValueError for a key too large to hash. Hashing a tuple visits all of it, by an unbounded recursion."""
    for key in keys:
        if isinstance(key, tuple | frozenset):
            _check_extent(key, lambda value: value if isinstance(value, tuple | frozenset) else None, MOST_KEY_VALUES)


def _check_extent(root: Any, children_of: Callable[[Any], Iterable[Any] | None], most: int = MOST_VALUES) -> None:
    """Raise ValueError if a tree is too large or too deep. Shared items can make it endless, or dwarf the file."""
    level, total = {id(root): (root, 1)}, 0
    for _ in range(DEEPEST_NESTING):
        below: dict[int, tuple[Any, int]] = {}
        for value, times in level.values():
            for child in children_of(value) or ():
                total += times
                if children_of(child) is not None:
                    below[id(child)] = child, times + below.get(id(child), (child, 0))[1]
        check_count("values", total, most)
        if not (level := below):
            return
    raise ValueError(f"it is nested more than {DEEPEST_NESTING} levels deep")


def _children(value: Any) -> Any:
    if isinstance(value, Opaque):
        return value.items.values()
    if isinstance(value, dict):
        return value.values()
    return value if type(value) in (list, tuple) else None


def _hashing(opcode: bytes, keys: slice) -> dict[int, Callable[[Any], None]]:
    """Return a dispatch entry that runs an opcode as usual, after checking the keys that it will hash."""
    plain = pickle._Unpickler.dispatch[opcode[0]]

    def load(self: Any) -> None:
        check_keys(self.stack[keys])
        plain(self)

    return {opcode[0]: load}


def _skip_frame(self: Any) -> None:
    self.read(_FRAME_LENGTH_BYTES)


class _BoundedUnpickler(pickle._Unpickler):
    """An unpickler that takes no more time or memory than the pickle's length warrants.

    It extends the one written in Python. The one in C sizes its memo by an index in the file, so one changed byte makes
    it fill gigabytes.
    """

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **pickle._Unpickler.dispatch,
        **_hashing(pickle.SETITEM, slice(-2, -1)),
        **_hashing(pickle.SETITEMS, slice(0, None, 2)),
        **_hashing(pickle.DICT, slice(0, None, 2)),
        **_hashing(pickle.ADDITEMS, slice(None)),
        **_hashing(pickle.FROZENSET, slice(None)),
        pickle.FRAME[0]: _skip_frame,
        # A bytearray would be filled with zeros before its content is known to be there.
        pickle.BYTEARRAY8[0]: pickle._Unpickler.dispatch[pickle.BINBYTES8[0]],
    }

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8", errors="replace")
        self.read, self.readline = file.read, file.readline
        self.stack: list[Any] = []
        self.metastack: list[list[Any]] = []
        self.append = self.stack.append

    def load(self) -> Any:
        """Read one pickle straight from the file, which is twice as quick as through frames."""
        read, dispatch = self.read, self.dispatch
        while (opcode := read(1)) != pickle.STOP:
            if not opcode:
                raise ValueError("it is cut short")
            if (step := dispatch.get(opcode[0])) is None:
                raise ValueError(f"it has the unknown opcode {opcode!r}")
            step(self)
        return self.stack.pop()


class Unpickler(_BoundedUnpickler):
    """An unpickler that gives a `SavedTensor` for a tensor, containers and plain values as such, and else `Opaque`."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.storages: dict[str, Storage] = {}
        self.unbuilt: dict[str, None] = {}
        """The classes and functions that the pickle names, and that `Opaque` stands for."""
        self._opaque_class = cache(_opaque_class)

    def find_class(self, module: str, name: str) -> Any:
        if constructor := _CONSTRUCTORS.get(f"{module}.{name}"):
            # A pickle can set attributes on what it is handed, so it gets nothing that outlives it.
            return lambda *arguments: constructor(*arguments)
        if module in ("torch", "torch.storage", "torch.cuda"):
            dtypes = _STORAGE_DTYPES if name.endswith("Storage") else _DTYPES
            if dtype := dtypes.get(name.removesuffix("Storage")):
                return dtype
        self.unbuilt[f"{module}.{name}"] = None
        return self._opaque_class(f"{module}.{name}")

    def persistent_load(self, identifier: Any) -> Any:
        match identifier:
            case ("storage", dtype, str() | int() as key, _, _, *view) if view in ([], [None]):
                self.storages.setdefault(str(key), Storage(str(key), dtype))
                return Storage(str(key), dtype)
            case ("module", module, *_):
                return module
        raise ValueError("it refers to data in a way that torch.save does not")


class _Dict(dict[Any, Any]):
    """A dict that ignores its attributes. A state dict has its modules' versions as one, which nothing here needs."""

    def __setstate__(self, state: Any) -> None:
        pass


def _ordered_dict(pairs: Any) -> _Dict:
    check_keys(key for key, _ in pairs)
    return _Dict(pairs)


def _opaque_class(kind: str) -> type[Opaque]:
    return type("Opaque", (Opaque,), {"kind": kind})


def _tensor(view: tuple[Any, ...], dtype: Any = None, flags: Any = None) -> SavedTensor | Opaque:
    storage, offset, shape, strides = view
    if not isinstance(storage, Storage):
        raise ValueError("a tensor has no storage")
    dtype = dtype or storage.dtype
    # The flags say that the values are the stored ones negated or conjugated.
    if not isinstance(dtype, torch.dtype) or flags:
        return _opaque_class("torch._utils._rebuild_tensor")()
    if len(shape) != len(strides):
        raise ValueError("a tensor has not as many strides as sizes")
    return SavedTensor(storage.key, dtype, counts(shape), counts(strides), *counts([offset]))
