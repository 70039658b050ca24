"""Writes the IR after each pass into a folder."""

from collections.abc import Callable
from itertools import count
from pathlib import Path

from tracemark.ir import Module
from tracemark.ir.text import print_module
from tracemark.support.files import PathLike, replacing


def ir_dumper(folder: PathLike) -> Callable[[str, Module], None]:
    numbers = count()

    def dump(pass_name: str, module: Module) -> None:
        with replacing(Path(folder) / f"{next(numbers):02}-{pass_name}.ir") as file:
            file.write(print_module(module).encode(errors="backslashreplace"))

    return dump
