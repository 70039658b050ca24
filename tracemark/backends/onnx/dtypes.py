"""ONNX's numbers for torch's dtypes."""

import torch
from onnx import TensorProto

from tracemark.ir.refusals import Unsupported
from tracemark.ir.types import dtype_name

INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]
"""torch has the dtype, but no kernels for it."""

_ONNX_DTYPES = {
    torch.bool: TensorProto.BOOL,
    torch.uint8: TensorProto.UINT8,
    torch.uint16: TensorProto.UINT16,
    torch.uint32: TensorProto.UINT32,
    torch.uint64: TensorProto.UINT64,
    INT4: TensorProto.INT4,
    torch.int8: TensorProto.INT8,
    torch.int16: TensorProto.INT16,
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
    torch.float8_e4m3fn: TensorProto.FLOAT8E4M3FN,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.float32: TensorProto.FLOAT,
    torch.float64: TensorProto.DOUBLE,
}


def has_onnx_dtype(dtype: torch.dtype) -> bool:
    return dtype in _ONNX_DTYPES


def onnx_dtype(dtype: torch.dtype) -> int:
    if not has_onnx_dtype(dtype):
        raise Unsupported(f"tensors of {dtype_name(dtype)} cannot be written to ONNX")
    return _ONNX_DTYPES[dtype]
