"""The kernels in plain torch operations: the oracle for the others, and the path for any device."""

from fp8_distopt.kernels.reference.casts import dequantize, encode, quantize, transpose
from fp8_distopt.kernels.reference.step import adam, adopt_outside_writes, recast, sum_squares

__all__ = [
    "adam",
    "adopt_outside_writes",
    "dequantize",
    "encode",
    "quantize",
    "recast",
    "sum_squares",
    "transpose",
]
