"""Internal: the intermediate representation (IR), a typed SSA graph with symbolic sizes.

Every op has origins: the torch ops, with their source locations, that it was made from. Start at `graph.py`.
"""

from tracemark.ir import ops as ops
from tracemark.ir.builder import Builder, Operand
from tracemark.ir.dims import Dim, Symbol, SymDim
from tracemark.ir.graph import Graph, Op, Value
from tracemark.ir.module import EntryPoint, Module, Output
from tracemark.ir.rewriter import Rewriter, Rules
from tracemark.ir.types import Shape, TensorType

__all__ = [
    "Builder",
    "Dim",
    "EntryPoint",
    "Graph",
    "Module",
    "Op",
    "Operand",
    "Output",
    "Rewriter",
    "Rules",
    "Shape",
    "SymDim",
    "Symbol",
    "TensorType",
    "Value",
]
