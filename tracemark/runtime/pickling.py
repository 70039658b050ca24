"""Names a loaded model by its path and digest, and loads what such a name stands for once in each process."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tracemark.formats.bundle.manifest import MANIFEST_FILE, manifest_folder
from tracemark.runtime.forks import repair_in_children
from tracemark.support.files import file_stamp

_Model = TypeVar("_Model")

_MOST_KEPT = 8


@dataclass(frozen=True, slots=True)
class Reference:
    """What a pickle holds in place of a model's graphs and weights."""

    path: str
    """It is absolute, since another process has another working folder."""
    digest: str
    options: dict[str, Any]
    """The other arguments of `Model.open`."""


class LoadedModels(Generic[_Model]):
    """The models that this process has most recently unpickled. They outlast the tasks that brought them."""

    def __init__(self, load: Callable[[Reference], _Model]) -> None:
        self._load, self._lock = load, threading.Lock()
        self._kept: dict[tuple[str, str], tuple[object, _Model]] = {}
        repair_in_children(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()

    def get(self, reference: Reference) -> _Model:
        """Return the model, which is loaded again only if its file has been touched or replaced."""
        key, version = (reference.path, repr(reference.options)), (reference.digest, _stamp(reference.path))
        with self._lock:
            if key not in self._kept or self._kept[key][0] != version:
                self._kept[key] = version, self._load(reference)
            self._kept[key] = self._kept.pop(key)
            if len(self._kept) > _MOST_KEPT:
                del self._kept[next(iter(self._kept))]
            return self._kept[key][1]


def _stamp(path: str) -> tuple[int, ...]:
    folder = manifest_folder(path)
    return file_stamp(folder / MANIFEST_FILE if folder else path)
