"""All that the optimizer knows of Transformer Engine. It is never imported: its tensors are recognized.

Its matmuls take each buffer's address and shape and ignore strides, so whatever they read is contiguous.
"""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from fp8_distopt.errors import UsageError
from fp8_distopt.fp8.foreign import ForeignBlockwise, ForeignMXFP8, ForeignScaling, ForeignStorage
from fp8_distopt.recipes import E4M3, E5M2, MX_BLOCK

OLDEST, NEWEST = (2, 7), (2, 21)

_PACKAGE = "transformer_engine"
_FORMATS = {"kFloat8E4M3": E4M3, "kFloat8E5M2": E5M2}
_LEFT_MASTER = "_fp8_distopt_master"  # on the parameter, from one optimizer to the next
_OTHER_RECIPE = (
    "Build the layer with DelayedScaling, Float8CurrentScaling, Float8BlockScaling or MXFP8BlockScaling "
    "and their default blocks, or outside quantized_model_init."
)


class _Fields(NamedTuple):
    """A tensor class's attributes, and the classes of its quantizers."""

    data: str
    scale: str
    columnwise: str
    columnwise_scale: str | None
    quantizers: tuple[str, ...]


_BY_BLOCK = ("_rowwise_data", "_rowwise_scale_inv", "_columnwise_data", "_columnwise_scale_inv")
_FIELDS = {
    "Float8Tensor": _Fields(
        "_data", "_scale_inv", "_transpose", None, ("Float8Quantizer", "Float8CurrentScalingQuantizer")
    ),
    "Float8BlockwiseQTensor": _Fields(*_BY_BLOCK, ("Float8BlockQuantizer",)),
    "MXFP8Tensor": _Fields(*_BY_BLOCK, ("MXFP8Quantizer",)),
}


def is_theirs(thing: object) -> bool:
    """Of a tensor or a layer."""
    if _PACKAGE not in sys.modules:
        return False
    return any(kind.__module__.startswith(f"{_PACKAGE}.") for kind in type(thing).__mro__)


def obstacle(tensor: Any) -> str | None:
    """Why one of its tensors cannot be held, as the rest of a sentence about it."""
    if problem := _version_obstacle():
        return problem
    kind, quantizer = type(tensor).__name__, getattr(tensor, "_quantizer", None)
    if (fields := _FIELDS.get(kind)) is None:
        return f"is Transformer Engine's {kind}, which is not supported. {_OTHER_RECIPE}"
    if torch.version.hip:
        return "is Transformer Engine's on ROCm, whose FP8 formats may differ. Use convert_to_fp8(model)."
    if quantizer is None:
        return "has no quantizer, as after unpickling. Build the layer, and copy the weight into it."
    if type(quantizer).__name__ not in fields.quantizers:
        return f"has a {type(quantizer).__name__}, which is not supported. {_OTHER_RECIPE}"
    for unsupported, what in (
        (getattr(tensor._fp8_dtype, "name", None) not in _FORMATS, f"the format {tensor._fp8_dtype}"),
        (not getattr(tensor, "_is_2D_scaled", True), "blocks of 1x128"),
        (getattr(quantizer, "with_2d_quantization", False), "MXFP8 blocks of 32x32"),
        (getattr(tensor, "_with_gemm_swizzled_scales", False), "swizzled scales"),
        (getattr(tensor, fields.data) is None, "no rowwise data"),
    ):
        if unsupported:
            return f"has {what}, which is not supported. {_OTHER_RECIPE}"
    multiple = MX_BLOCK.columns if kind == "MXFP8Tensor" else 16
    if tensor.dim() != 2 or any(size % multiple or not size for size in tensor.shape):
        return (
            f"has shape {tuple(tensor.shape)}, but must be a matrix whose sizes are multiples of {multiple}. "
            "Build its layer outside quantized_model_init."
        )
    return None


def _version_obstacle() -> str | None:
    version = str(getattr(sys.modules[_PACKAGE], "__version__", "of an unknown version"))
    match = re.match(r"(\d+)\.(\d+)", version)
    if match and OLDEST <= (int(match[1]), int(match[2])) <= NEWEST:
        return None
    oldest, newest = (".".join(map(str, end)) for end in (OLDEST, NEWEST))
    return (
        f"comes from Transformer Engine {version}, and fp8_distopt knows the insides of {oldest} to {newest} "
        "only. Install one of those, or build the model outside quantized_model_init and without "
        "fuse_wgrad_accumulation."
    )


def _recipe(tensor: Any) -> ForeignScaling:
    quantizer, fmt = tensor._quantizer, _FORMATS[tensor._fp8_dtype.name]
    name = type(quantizer).__name__
    if name == "Float8Quantizer":
        return ForeignScaling(fmt, power_of_two=False, dictated=True)
    if name == "MXFP8Quantizer":
        return ForeignMXFP8(fmt)
    kind = ForeignBlockwise if name == "Float8BlockQuantizer" else ForeignScaling
    return kind(
        fmt, power_of_two=bool(quantizer.force_pow_2_scales), least_amax=float(quantizer.amax_epsilon)
    )


class TransformerEngineStorage(ForeignStorage):
    """For a tensor without an `obstacle`. Making one changes nothing.

    Block scales are padded at the end of both dimensions. MXFP8's columnwise copy is a second quantization
    in the weight's own shape, so it stays outside the bucket's transposes.
    """

    def __init__(self, tensor: Any) -> None:
        self._tensor, self._fields = tensor, _FIELDS[type(tensor).__name__]
        recipe, data = _recipe(tensor), getattr(tensor, self._fields.data)
        self._is_mx = recipe.weight_block == MX_BLOCK
        self._padded_scale: torch.Tensor = getattr(tensor, self._fields.scale)
        self._grid = recipe.weight_block and recipe.weight_block.grid(*data.shape)
        self._columnwise = self._columnwise_now()
        scale = self.shown_scale().clone(memory_format=torch.contiguous_format)
        super().__init__(data, scale, None if self._is_mx else self._columnwise[0], None, recipe)
        self._took_over = False

    def shown_scale(self) -> torch.Tensor:
        return self._padded_scale.view(()) if self._grid is None else _corner(self._padded_scale, self._grid)

    def is_in_place(self) -> bool:
        data, scale = (getattr(self._tensor, name) for name in self._fields[:2])
        return data is self.data and scale is self._padded_scale

    def copies(self) -> list[torch.Tensor]:
        return [part for part in self._columnwise if part is not None and part is not self.transposed]

    def dictation(self) -> tuple[torch.Tensor, torch.Tensor]:
        quantizer = self._tensor._quantizer
        return quantizer.scale.view(1), quantizer.amax.view(1)

    def initial_values(self) -> torch.Tensor | None:
        return getattr(self._tensor, "get_high_precision_init_val", lambda: None)()

    def whole_values(self) -> torch.Tensor:
        if not self._took_over:  # not before now: an earlier optimizer may still have held the weight
            self._took_over, left = True, vars(self._tensor).get(_LEFT_MASTER)
            self.master = left if left is not None and left.values.device == self.data.device else None
        return super().whole_values()

    def note_master(self) -> None:
        was_left = vars(self._tensor).pop(_LEFT_MASTER, None) is not None
        if hasattr(self._tensor, "clear_high_precision_init_val"):
            self._tensor.clear_high_precision_init_val()
        elif not was_left:
            warnings.warn(
                "The masters of Transformer Engine's weights start from their FP8 values. To start from the "
                "exact ones, pass preserve_high_precision_init_val=True to quantized_model_init.",
                stacklevel=1,
            )

    def release(self) -> None:
        super().release()
        if self.master is not None:
            vars(self._tensor)[_LEFT_MASTER] = self.master

    def read_back(self) -> None:
        tensor, moved = self._tensor, not self.is_in_place()
        data, scale = (getattr(tensor, name) for name in self._fields[:2])
        if moved and data is not None:
            if obstacle(tensor) or _recipe(tensor) != self.recipe:
                raise UsageError(
                    "A Transformer Engine weight was given a tensor of another recipe after the optimizer "
                    "was built. Write its values with weight.copy_(), or build a new optimizer."
                )
            self.data.copy_(data)
            self.shown_scale().copy_(scale.view(()) if self._grid is None else _corner(scale, self._grid))
        # A block of zeros gets the exponent byte 0, which is no normal FP32 number.
        self.scale.copy_(self.shown_scale().clamp(min=1) if self._is_mx else self.shown_scale())
        if moved:
            if self.transposed is not None:
                self.transposed.copy_(self.data.t())
            self.publish()

    def publish(self) -> None:
        tensor, fields = self._tensor, self._fields
        if self._columnwise[0] is None and self.is_in_place():  # a first backward may have made one
            self._columnwise = self._columnwise_now()
        columnwise, columnwise_scale = self._columnwise
        self.shown_scale().copy_(self.scale)
        if self.transposed is not None:
            columnwise = self.transposed
        elif columnwise is not None and self._is_mx and columnwise_scale is not None:
            self._quantize_columns(columnwise, columnwise_scale)
        elif columnwise is not None:
            columnwise.copy_(self.data.t())
        if columnwise_scale is not None and not self._is_mx:
            _corner(columnwise_scale, self.scale.shape[::-1]).copy_(self.scale.t())

        self._columnwise = columnwise, columnwise_scale
        for name, value in zip(fields[:4], (self.data, self._padded_scale, *self._columnwise), strict=True):
            if name is not None:
                setattr(tensor, name, value)
        if fields.columnwise_scale is None:
            tensor._transpose_invalid = columnwise is None

    def _columnwise_now(self) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        tensor, fields = self._tensor, self._fields
        scale = None if fields.columnwise_scale is None else getattr(tensor, fields.columnwise_scale)
        return getattr(tensor, fields.columnwise), scale

    def _quantize_columns(self, columnwise: torch.Tensor, padded_scale: torch.Tensor) -> None:
        kernels, fmt = self.kernels, self.recipe.weight
        values = kernels.dequantize(self.data, self.scale, fmt, torch.bfloat16, MX_BLOCK)  # which is exact
        _, _, codes, scale = kernels.quantize(values, fmt, data=False, transposed=True, block=MX_BLOCK)
        assert codes is not None and scale is not None
        columnwise.copy_(codes.t())
        _corner(padded_scale, scale.shape[::-1]).copy_(scale.t())


def _corner(padded: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return padded[: shape[0], : shape[1]]


def layer_weights(model: nn.Module | None) -> set[int]:
    """The ids of the matrices in its layers, quantized or not."""
    layers = filter(is_theirs, model.modules()) if model is not None and _PACKAGE in sys.modules else ()
    return {id(param) for layer in layers for param in layer.parameters(recurse=False) if param.dim() == 2}


class _MainGrad:
    """A copy of the parameter must not write into the original's bucket."""

    def __init__(self, get: Callable[[], torch.Tensor] | None = None) -> None:
        self._get = get or _refuse_copy

    def __call__(self) -> torch.Tensor:
        return self._get()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _MainGrad, ()


def _refuse_copy() -> NoReturn:
    raise UsageError("No optimizer holds this copy of a fuse_wgrad_accumulation layer. Build one for it.")


def offer_main_grad(param: torch.Tensor, get: Callable[[], torch.Tensor]) -> None:
    """Under `fuse_wgrad_accumulation`, each backward then calls `get` and adds to what it returns.

    The layers do that for any parameter with the mark of Megatron's FSDP.
    """
    withdraw_main_grad(param)
    vars(param).update(__fsdp_param__=True, get_main_grad=_MainGrad(get))


def withdraw_main_grad(param: torch.Tensor) -> None:
    # With the last of these, a layer would hand autograd a gradient of garbage.
    for name in ("__fsdp_param__", "get_main_grad", "main_grad", "grad_added_to_main_grad"):
        vars(param).pop(name, None)


def mark_obstacle(param: torch.Tensor) -> str | None:
    """Why a parameter's gradients would be lost, as the rest of a sentence about it."""
    if getattr(param, "skip_backward_post_hook", False):
        return "has delay_wgrad_compute, so its gradient would come after its bucket has left. Turn that off."
    if getattr(param, "overwrite_main_grad", False):
        return "has overwrite_main_grad, which would erase earlier gradients. Remove that attribute."
    return None


def fusion_obstacle(param: torch.Tensor) -> str | None:
    """Why the running backward may not add into a bucket, as the rest of a sentence about the weight."""
    if obstacle := mark_obstacle(param):
        return obstacle
    if getattr(sys.modules.get(f"{_PACKAGE}.pytorch.graph"), "is_graph_capturing", bool)():
        return (
            "is being captured by make_graphed_callables, whose replays would not report its gradient. "
            "Turn fuse_wgrad_accumulation off."
        )
    return _version_obstacle()
