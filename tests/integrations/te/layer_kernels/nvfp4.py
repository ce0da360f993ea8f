"""NVFP4 tensors, cast by Transformer Engine's own reference quantizer. Gradients are rounded to nearest."""

import importlib
import inspect
import pkgutil
from functools import cache

import torch
import torch.nn.functional as F

from tests import replay
from tests.integrations.te import kernels

_quantize, _dequantize, _as_matmuls_read = kernels.quantize, kernels.dequantize, kernels.as_matmuls_read
SIDES = "rowwise", "columnwise"


@cache
def reference():
    """Return the module of the reference quantizer, whose name differs between releases."""
    package = importlib.import_module("transformer_engine.pytorch.custom_recipes")
    (name,) = (module.name for module in pkgutil.iter_modules(package.__path__) if "nvfp4" in module.name)
    return importlib.import_module(f"{package.__name__}.{name}")


@replay.as_one_launch
def reference_parts(matrix, square, hadamard=False):
    """Return the tensor's attributes for both copies, without padding."""
    module = reference()
    formats = (getattr(module, "reference_utils", None) or module.utils).Fp4Formats
    quantizer = module.NVFP4QuantizerRef(
        formats.E2M1, quant_tile_shape=(16 if square else 1, 16), with_rht=hadamard
    )
    cast = quantizer.quantize(matrix)
    return {
        "rowwise_data": cast.data,
        "rowwise_scale_inv": cast.scale.view(torch.uint8),
        "amax_rowwise": cast.global_amax_row,
        "columnwise_data": cast.data_t,
        "columnwise_scale_inv": cast.scale_t.view(torch.uint8),
        "amax_columnwise": cast.global_amax_col,
    }


def _is_nvfp4(thing):
    return type(thing).__name__.startswith("NVFP4")


@torch.no_grad()
def quantize(tensor, quantizer, out=None, noop=None):
    if not _is_nvfp4(quantizer):
        return _quantize(tensor, quantizer, out, noop)
    matrix = tensor.detach().reshape(-1, tensor.shape[-1]).contiguous()
    parts = reference_parts(matrix, quantizer.with_2d_quantization, quantizer.with_rht)
    parts["rowwise_data"] = parts["rowwise_data"].view(*tensor.shape[:-1], -1)
    for side in SIDES:
        scales = parts[f"{side}_scale_inv"]
        parts[f"{side}_scale_inv"] = F.pad(scales, (0, -scales.shape[1] % 4, 0, -len(scales) % 128))
        if not getattr(quantizer, f"{side}_usage"):
            parts |= {key: None for key in parts if side in key}
    if out is None:
        kind = importlib.import_module("transformer_engine.pytorch.tensor.nvfp4_tensor").NVFP4Tensor
        parts |= {key: False for key in inspect.signature(kind.__new__).parameters if "swizzled" in key}
        return kind(tensor.shape, tensor.dtype, fp4_dtype=quantizer.dtype, quantizer=quantizer, **parts)
    for key, part in parts.items():
        old = getattr(out, f"_{key}")
        setattr(out, f"_{key}", part if old is None or part is None else old.copy_(part))
    return out


def _values(tensor, side):
    data, scales, amax = (
        getattr(tensor, name) for name in (f"_{side}_data", f"_{side}_scale_inv", f"_amax_{side}")
    )
    assert all(part.is_contiguous() for part in (data, scales)) and data.data_ptr() % 16 == 0
    numbers = reference().cast_from_fp4x2(data.reshape(-1, data.shape[-1]), torch.float32)
    scales = scales[: len(numbers), : numbers.shape[1] // 16].view(torch.float8_e4m3fn).float()
    values = numbers * (scales * amax * (1 / (6 * 448))).repeat_interleave(16, dim=1)
    return values.view(*data.shape[:-1], -1) if side == "rowwise" else values.t()


def dequantize(tensor, dtype):
    if not _is_nvfp4(tensor):
        return _dequantize(tensor, dtype)
    return _values(tensor, "rowwise").to(kernels.DTYPES[dtype.name])


@torch.no_grad()
def as_matmuls_read(tensor, columnwise):
    """A Hadamard transform stays in the values: it cancels between the two operands of a weight gradient."""
    return _values(tensor, SIDES[columnwise]) if _is_nvfp4(tensor) else _as_matmuls_read(tensor, columnwise)


KERNELS = {"quantize": quantize, "dequantize": dequantize, "as_matmuls_read": as_matmuls_read}
