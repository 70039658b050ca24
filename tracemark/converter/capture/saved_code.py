"""Finds what in a saved program's graph would make torch run code of the file's choosing.

torch evaluates size expressions and guards as Python, pastes names into source that it executes, imports what a pytree
names, and takes any of its own attributes for an operator. Each is held here to what `torch.export.save` writes.
"""

import ast
import dataclasses
import json
import re
from collections.abc import Iterator
from functools import reduce
from typing import Any

import torch

from tracemark.converter.fx.torch_private import HigherOrderOperator, OpOverload, SchemaUnion, schema

_FUNCTION = re.compile(
    r"_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs|eq|ne|[gl][et]|and_|or_|not_|[lr]shift)"
    r"|math\.(ceil|floor|trunc)|torch\._?sym_(int|float|ite|max|min|not|sqrt|sum)|torch\._functorch\.predispatch\.\w+"
    r"|torch\._C\._set_grad_enabled|torch\.amp\.autocast_mode\._(enter|exit)_autocast"
)
_OPERATOR = re.compile(r"torch\.ops(\.\w+){2,3}")
_FILE_OPERATORS = ("aten.from_file", "aten.save", "debugprims.load_tensor")

_SYMBOL = re.compile(r"[a-z]+\d+")
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?")
_SIZE_CONSTANT = re.compile(r"true|false|oo|zoo|nan|int_oo")
_SIZE_FUNCTION = re.compile(
    r"Integer|Rational|Add|Mul|Pow|Abs|Max|Min|floor|ceiling|Piecewise|ExprCondPair|And|Or|Not|Eq|Ne|[GL][et]"
    r"|Equality|Unequality|(Strict)?(Greater|Less)Than|(Floor|Ceil|Clean|IntTrue|FloatTrue)Div|(Python)?Mod|[LR]Shift"
    r"|(Ceil|Floor|Trunc|Round)ToInt|(Trunc)?ToFloat|RoundDecimal|PowByNatural|FloatPow|ModularIndexing|Where|Identity"
    r"|IsNonOverlappingAndDenseIndicator|OpaqueUnaryFn_\w+|BitwiseFn_\w+"
)
_GUARD_FUNCTION = re.compile(
    r"abs|bool|float|int|max|min|round|math\.\w+|torch\._?sym_\w+|.+\.(size|stride|storage_offset)"
)
_ARITHMETIC = (
    *(ast.Expression, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Tuple, ast.Load),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)
_ENDS_A_LITERAL = re.compile(r"""["'\\\r\n]""")
_DEFAULT_FACTORIES = ("list", "dict", "set", "tuple", "int", "float", "str", "bool")

_IDENTIFIER_FIELDS = ("name", "as_name", "forward_arg_names")
_ATTRIBUTE_FIELDS = ("parameter_name", "buffer_name", "tensor_constant_name", "custom_obj_name", "user_input_name")
_INTEGER_FIELDS = ("as_int", "as_ints", "min_val", "max_val")


class NamesCode(Exception):
    """Raised with a clause that says what in a file could run code."""


def check_program(program: schema.ExportedProgram) -> None:
    """Raise NamesCode unless the program can be deserialised, and run, without running anything but operators."""
    for record, name, value in _fields(program):
        if name in ("target", "as_operator"):
            is_safe = _is_operator(value)
        elif name == "expr_str":
            # sympy has its own reading of comments and line ends, so it gets the text of the tree that was checked.
            if is_safe := (tree := _parsed(value)) is not None and _is_size(tree):
                record.expr_str = ast.unparse(tree)
        elif name == "guards_code":
            is_safe = (tree := _parsed(value)) is not None and all(map(_is_guard_part, ast.walk(tree)))
        elif name in ("in_spec", "out_spec"):
            is_safe = _is_plain_tree(json.loads(value)[1])
        elif name in _IDENTIFIER_FIELDS:
            is_safe = isinstance(value, str) and (value.isidentifier() or not value)
        elif name in _ATTRIBUTE_FIELDS or (name == "as_string" and isinstance(record, schema.ConstantValue)):
            is_safe = is_quotable(value)
        else:
            is_safe = name not in _INTEGER_FIELDS or isinstance(value, int)
        if not is_safe:
            raise NamesCode(f"its {type(record).__name__}.{name} is {value!r:.200}")
        if isinstance(record, schema.Node):
            # torch looks up each name in it, and nothing here reads it.
            record.metadata.pop("source_fn_stack", None)


def _fields(record: Any) -> Iterator[tuple[Any, str, Any]]:
    """Yield each plain value in or below a record, with the record and the field that hold it, alone or in a list."""
    for name in [record.type] if isinstance(record, SchemaUnion) else [one.name for one in dataclasses.fields(record)]:
        pending = [getattr(record, name)]
        while pending:
            if dataclasses.is_dataclass(value := pending.pop()):
                yield from _fields(value)
            elif isinstance(value, list | dict):
                pending += value.values() if isinstance(value, dict) else value
            elif value is not None:
                yield record, str(name), value


def _is_operator(name: str) -> bool:
    if not _OPERATOR.fullmatch(name):
        return bool(_FUNCTION.fullmatch(name)) and ".__" not in name
    steps = name.split(".")[2:]
    try:
        found = reduce(getattr, steps, torch.ops)
    except AttributeError:
        # torch fails on it too, and says that it is not registered.
        return True
    return isinstance(found, OpOverload | HigherOrderOperator) and ".".join(steps[:2]) not in _FILE_OPERATORS


def _parsed(text: str) -> ast.Expression | None:
    try:
        return ast.parse(text, mode="eval")
    except SyntaxError:
        return None


def _is_size(node: ast.AST) -> bool:
    """Return whether the code only builds a sympy expression. Most of sympy's functions would evaluate a string."""
    match node:
        case ast.Call(ast.Name("Symbol" | "Float" as kind), [ast.Constant(str(text))], keywords):
            is_literal = (_SYMBOL if kind == "Symbol" else _NUMBER).fullmatch(text)
            return bool(is_literal) and all(one.arg and _is_size(one.value) for one in keywords)
        case ast.Call(ast.Name(function), arguments, []):
            return bool(_SIZE_FUNCTION.fullmatch(function)) and all(map(_is_size, arguments))
        case ast.Name(name):
            return bool(_SYMBOL.fullmatch(name) or _SIZE_CONSTANT.fullmatch(name))
        case ast.Constant(value):
            return isinstance(value, int | float)
    return isinstance(node, _ARITHMETIC) and all(map(_is_size, ast.iter_child_nodes(node)))


def _is_guard_part(node: ast.AST) -> bool:
    match node:
        case ast.Call(function):
            return bool(_GUARD_FUNCTION.fullmatch(ast.unparse(function)))
        case ast.Attribute(_, name) | ast.Name(name):
            return not name.endswith("__")
        case ast.Constant(value):
            return isinstance(value, int | float | None) or is_quotable(value)
    return isinstance(node, (ast.Subscript, *_ARITHMETIC))


def is_quotable(text: object) -> bool:
    """Return whether the text is safe between quotes, where torch puts it unescaped in the source that it generates."""
    return isinstance(text, str) and not _ENDS_A_LITERAL.search(text)


def _is_plain_tree(spec: dict[str, Any]) -> bool:
    """Return whether the structure of the inputs or outputs names no enum or default factory for torch to import."""
    context = spec["context"]
    if isinstance(context, str) and context.lstrip().startswith(("[", "{")):
        context = json.loads(context)
    return _is_plain_context(context) and all(map(_is_plain_tree, spec["children_spec"]))


def _is_plain_context(context: object) -> bool:
    match context:
        case {"__enum__": _}:
            return False
        case {"default_factory_module": module, "default_factory_name": name, "dict_context": keys}:
            return module == "builtins" and name in _DEFAULT_FACTORIES and _is_plain_context(keys)
        case dict() | list():
            return all(map(_is_plain_context, context.values() if isinstance(context, dict) else context))
    return not isinstance(context, str) or is_quotable(context)
