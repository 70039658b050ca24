"""Watches the tensors that share memory with others on only some paths.

After `y = x if test else z`, the graph has a `y` of its own. That matches eager until one of them is written to and the
other is then used, so the branch is given up if that happens.
"""

from collections.abc import Callable, Iterable
from typing import NoReturn

import torch
from torch import Tensor
from torch.fx import Node

from tracemark.converter.fx.torch_private import storage_id

_REASON = "a later write in place would show in another tensor on only some of its paths"


class Sharing:
    """`given` has the placeholders, whose tensors the caller sees. A *site* is a branch or a loop."""

    def __init__(self, given: Iterable[Node], give_up: Callable[[object, str], NoReturn]) -> None:
        self._given, self._give_up = given, give_up
        self._possible: dict[int, tuple[set[int], object]] = {}
        self._outdated: dict[int, object] = {}

    @property
    def is_uncertain(self) -> bool:
        return bool(self._outdated)

    def may_be(self, joined: Tensor, sources: Iterable[Tensor], site: object) -> None:
        """Note that a tensor is, in eager, one of the sources."""
        storages = set().union(*(self._storages(storage_id(one)) for one in (joined, *sources)))
        self._possible[storage_id(joined)] = storages, site

    def watch(self, tensor: Tensor, site: object) -> None:
        """Note that a site's result stands for several tensors."""
        self._possible.setdefault(storage_id(tensor), ({storage_id(tensor)}, site))

    def derived(self, copy: Tensor, sources: Iterable[Tensor]) -> Tensor:
        """Return a tensor that stands for others, which a site has made, after noting that."""
        sources = [one for one in sources if storage_id(one) != storage_id(copy)]
        sites = [self._possible[storage][1] for storage in map(storage_id, sources) if storage in self._possible]
        if sites:
            self.may_be(copy, sources, sites[0])
        return copy

    def compare(self, first: Tensor, second: Tensor) -> None:
        """Note that the model asks whether two tensors are one."""
        storages = storage_id(first), storage_id(second)
        if storages[0] != storages[1] and self._storages(storages[0]) & self._storages(storages[1]):
            site = next(self._possible[one][1] for one in storages if one in self._possible)
            self._give_up(site, "later code asks whether its result is the very tensor that it got")

    def write(self, storage: int) -> None:
        if not self._possible:
            return
        written = self._storages(storage)
        for other, (storages, site) in self._possible.items():
            if other == storage:
                self._outdated |= dict.fromkeys(storages - {storage}, site)
            elif not storages.isdisjoint(written):
                self._outdated[other] = site
        self.read(node.meta["val"] for node in self._given)

    def read(self, tensors: Iterable[object]) -> None:
        for tensor in tensors if self._outdated else ():
            is_dense = isinstance(tensor, Tensor) and tensor.layout == torch.strided
            if is_dense and (site := self._outdated.get(storage_id(tensor))):  # type: ignore[arg-type]
                self._give_up(site, _REASON)

    def _storages(self, storage: int) -> set[int]:
        return self._possible[storage][0] if storage in self._possible else {storage}
