"""Lists the public interface, a line for each thing promised. `python -m tests.promises.interface` records it."""

import enum
import inspect
import typing
from functools import cached_property
from importlib import import_module
from pathlib import Path

import typer

from tracemark.cli.app import app
from tracemark.converter.lowerings.extensions import Builder
from tracemark.ir import SymDim

PUBLIC = (
    "",
    ".bundles",
    ".checkpoints",
    ".debugging",
    ".huggingface",
    ".onnx",
    ".partitioning",
    ".precision",
    ".runtime",
    ".serving",
    ".tensorrt",
)
MODULES = [f"tracemark{name}" for name in PUBLIC]
SNAPSHOT = Path(__file__).with_name("interface.txt")
CONSTRUCTED = {"Converter", "Budget", "Policy", "Rule", "Settings", "ByCapability", "ByCut", "BySharing", "BySize"}
"""The classes that users make themselves. They only receive the others."""
PROTOCOLS = (
    "__getitem__",
    "__iter__",
    "__len__",
    "__contains__",
    "__enter__",
    "__aenter__",
    "__await__",
    "__bool__",
    "__call__",
)


def parameters(function):
    signature = inspect.signature(function)
    plain = [
        one.replace(annotation=one.empty) for one in signature.parameters.values() if one.name not in ("self", "cls")
    ]
    return str(signature.replace(parameters=plain, return_annotation=signature.empty))


def is_ours(thing):
    return isinstance(thing, type) and thing.__module__.startswith("tracemark")


def is_promised(base):
    if is_ours(base):
        return any(base.__name__ in import_module(module).__all__ for module in MODULES)
    return base is not object


def classes_in(annotation, module):
    """Those of ours that a caller gets, and so can use, whether or not they are exported."""
    if isinstance(annotation, str | typing.ForwardRef):
        name = annotation if isinstance(annotation, str) else annotation.__forward_arg__
        annotation = eval(name, vars(import_module(module)))
    if is_ours(annotation):
        yield annotation
    for argument in () if typing.get_origin(annotation) is typing.Literal else typing.get_args(annotation):
        yield from classes_in(argument, module)


def describe_function(name, function):
    yield f"{'async ' * inspect.iscoroutinefunction(function)}{name}{parameters(function)}"
    yield from classes_in(inspect.unwrap(function).__annotations__.get("return"), function.__module__)


def describe_class(name, kind, is_exported):
    """Yields lines, and the classes that its members give."""
    bases = ", ".join(base.__name__ for base in kind.__bases__ if is_promised(base))
    yield f"class {name}({bases})" if is_exported and bases else f"class {name}"
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in kind)
        return
    if name.rpartition(".")[2] in CONSTRUCTED:
        yield f"{name}{parameters(kind)}"
    owners = [one for one in reversed(kind.__mro__) if is_ours(one)]
    fields = {field: (one, hint) for one in owners for field, hint in inspect.get_annotations(one).items()}
    members = {member: value for one in owners for member, value in vars(one).items() if member not in fields}
    for field, (owner, hint) in fields.items():
        if not field.startswith("_"):
            yield f"{name}.{field}"
            yield from classes_in(hint, owner.__module__)
    for member, value in members.items():
        if member.startswith("_") and member not in PROTOCOLS:
            continue
        if isinstance(value, property | cached_property):
            yield f"{name}.{member}"
            yield from list(describe_function("", value.fget if isinstance(value, property) else value.func))[1:]
        elif callable(function := getattr(value, "__func__", value)):
            yield from describe_function(f"{name}.{member}", function)
        else:
            yield f"{name}.{member}"


def python_lines():
    exported = {
        f"{module}.{name}": getattr(import_module(module), name)
        for module in MODULES
        for name in import_module(module).__all__
    }
    pending, seen = list(exported.items()), {one for one in exported.values() if isinstance(one, type)}
    pending.append(("<Builder>", Builder))  # what a lowering that the user registers is given
    seen |= {Builder, SymDim}  # of a dynamic size, only its arithmetic is promised
    while pending:
        name, thing = pending.pop()
        if isinstance(thing, type):
            found = describe_class(name, thing, name in exported)
        else:
            found = describe_function(name, thing) if inspect.isfunction(thing) else [name]
        for one in found:
            if isinstance(one, str):
                yield one
            elif one not in seen:
                seen.add(one)
                pending.append((f"<{one.__name__}>", one))


def command_lines():
    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        prefix = f"$ tracemark {name}".strip()
        arguments = [one for one in command.params if one.param_type_name == "argument"]
        yield " ".join([prefix, *(one.name.upper() if one.required else f"[{one.name.upper()}]" for one in arguments)])
        for option in (one for one in command.params if one not in arguments):
            value = "" if option.is_flag else " VALUE..." if option.multiple else " VALUE"
            default = getattr(option.default, "value", option.default)
            note = " (required)" if option.required else f" (default {default})" if default else ""
            yield f"{prefix} {' | '.join([*option.opts, *option.secondary_opts])}{value}{note}"


def interface():
    return [
        *sorted(python_lines(), key=lambda line: line.removeprefix("class ").removeprefix("async ")),
        *sorted(command_lines()),
    ]


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in interface()))
