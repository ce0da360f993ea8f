"""Transformer Engine's FP8 tensor classes. They are recognized by name, so the library is never imported.

TE's matmuls take each buffer's address and shape and ignore strides, so whatever they read is contiguous.
"""

import re
import sys
import warnings
from functools import partial
from typing import Any, NamedTuple

import torch

from fp8_distopt.comm.transport import Transport
from fp8_distopt.errors import UsageError
from fp8_distopt.fp8.storage import Fp8Storage
from fp8_distopt.integrations.transformer_engine import reconcile
from fp8_distopt.integrations.transformer_engine.initial_values import LEFT_MASTER, drop_initial_values
from fp8_distopt.integrations.transformer_engine.nvfp4 import tensor as nvfp4
from fp8_distopt.integrations.transformer_engine.reconcile import SLACK, Masters, Read, reconciled
from fp8_distopt.integrations.transformer_engine.scaling import TeBlockwise, TeMXFP8, TeScaling, te_scale
from fp8_distopt.kernels import reference
from fp8_distopt.optim.buffers.external_fp8 import ExternalFp8Storage
from fp8_distopt.recipes import E4M3, E5M2, MX_BLOCK

OLDEST, NEWEST = (2, 7), (2, 21)
_warned_versions: set[str] = set()

PACKAGE = "transformer_engine"
_FORMATS = {"kFloat8E4M3": E4M3, "kFloat8E5M2": E5M2}
_OTHER_RECIPE = (
    "Build the layer with DelayedScaling, Float8CurrentScaling, Float8BlockScaling, MXFP8BlockScaling or "
    "NVFP4BlockScaling and their default settings, or outside quantized_model_init."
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
    nvfp4.CLASS_NAME: _Fields(*_BY_BLOCK, ("NVFP4Quantizer",)),
}


def is_from_te(thing: object) -> bool:
    """Whether a tensor or a layer is of one of TE's classes."""
    return any(kind.__module__.startswith(f"{PACKAGE}.") for kind in type(thing).__mro__)


def unsupported_reason(tensor: Any) -> str | None:
    """Say why a TE tensor cannot be held, as the rest of a sentence that starts with its name."""
    if problem := version_problem():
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
    variant = nvfp4.unsupported_variant(tensor) if kind == nvfp4.CLASS_NAME else _unsupported_variant(tensor)
    for unsupported, what in (
        (variant, variant),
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


def _unsupported_variant(tensor: Any) -> str | None:
    variants = {
        f"the format {tensor._fp8_dtype}": getattr(tensor._fp8_dtype, "name", None) not in _FORMATS,
        "blocks of 1x128": not getattr(tensor, "_is_2D_scaled", True),
        "MXFP8 blocks of 32x32": getattr(tensor._quantizer, "with_2d_quantization", False),
    }
    return next((name for name, applies in variants.items() if applies), None)


def version_problem() -> str | None:
    """Say why the installed release is too old, as the rest of a sentence. Warn of a newer one."""
    version = str(getattr(sys.modules[PACKAGE], "__version__", "of an unknown version"))
    match = re.match(r"(\d+)\.(\d+)", version)
    oldest, newest = (".".join(map(str, end)) for end in (OLDEST, NEWEST))
    if match and (release := (int(match[1]), int(match[2]))) >= OLDEST:
        if release > NEWEST and version not in _warned_versions:
            _warned_versions.add(version)
            warnings.warn(
                f"Transformer Engine {version} is newer than {newest}, the last release that fp8_distopt "
                "was tested with. Compare a short run's losses with those of another optimizer.",
                stacklevel=1,
            )
        return None
    return (
        f"comes from Transformer Engine {version}, and fp8_distopt needs {oldest} or later. "
        "Install such a release, or build the model outside quantized_model_init and without "
        "fuse_wgrad_accumulation."
    )


def _recipe(tensor: Any) -> TeScaling:
    quantizer, fmt = tensor._quantizer, _FORMATS[tensor._fp8_dtype.name]
    name = type(quantizer).__name__
    if name == "Float8Quantizer":
        return TeScaling(fmt, power_of_two=False, delayed=True)
    if name == "MXFP8Quantizer":
        return TeMXFP8(fmt)
    kind = TeBlockwise if name == "Float8BlockQuantizer" else TeScaling
    return kind(
        fmt, power_of_two=bool(quantizer.force_pow_2_scales), least_amax=float(quantizer.amax_epsilon)
    )


class TeTensorStorage(ExternalFp8Storage):
    """Wraps one supported TE tensor. Constructing it does not modify the tensor.

    The tensor shares `data` and `transposed`, and has its own copy of the scales. TE writes to all
    of them without telling anyone, so writes are detected afterwards.

    Block scales are padded at the end of both dimensions. MXFP8's columnwise copy is a second quantization
    in the weight's own shape, so it stays outside the bucket's transposes.
    """

    recipe: TeScaling

    def __init__(self, tensor: Any) -> None:
        self._tensor, self._fields = tensor, _FIELDS[type(tensor).__name__]
        recipe, data = _recipe(tensor), getattr(tensor, self._fields.data)
        self._is_mx = recipe.weight_block == MX_BLOCK
        self._padded_scale: torch.Tensor = getattr(tensor, self._fields.scale)
        self._grid = recipe.weight_block and recipe.weight_block.grid(*data.shape)
        self._columnwise = self._columnwise_now()
        scale = self.te_scale_view().clone(memory_format=torch.contiguous_format)
        super().__init__(data, scale, None if self._is_mx else self._columnwise[0], None, recipe)
        self._took_over = False

    def te_scale_view(self) -> torch.Tensor:
        return self._padded_scale.view(()) if self._grid is None else _corner(self._padded_scale, self._grid)

    def is_in_place(self) -> bool:
        """False if the tensor has been pointed at other memory."""
        data, scale = (getattr(self._tensor, name) for name in self._fields[:2])
        return data is self.data and scale is self._padded_scale

    def extra_transposes(self) -> list[torch.Tensor]:
        return [part for part in self._columnwise if part is not None and part is not self.transposed]

    def quantizer_state(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return views of the quantizer's `scale` and `amax`. Do not cache them: TE may reallocate both."""
        quantizer = self._tensor._quantizer
        return quantizer.scale.view(1), quantizer.amax.view(1)

    def stored(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.data, self.scale

    def scaling_rule(self) -> dict[str, Any]:
        names = () if self.recipe.is_like_ours else ("power_of_two", "least_amax", "delayed")
        return {name: getattr(self.recipe, name) for name in names}

    def broadcast(self, transport: Transport) -> None:
        self.copy_from_tensor()
        for part in (self.data, self.scale):
            transport.broadcast(part)
        if self.transposed is not None:
            self.transposed.copy_(self.data.t())
        self.copy_to_tensor()

    def sync_user_writes(self) -> None:
        """Replace the master with the weight's value wherever it no longer rounds to the weight."""
        old_scale = self.scale.clone()
        self.copy_from_tensor()
        if self.master is None or not self.master.values.numel():
            return
        bands = {rows.start: self.band(rows) for rows in self.bands()}
        held = {top: b.master for top, b in bands.items() if b.master is not None and b.master.values.numel()}
        masters = [Masters(bands[top], piece.span, piece.read) for top, piece in held.items()]
        check = partial(reconciled, self.recipe, list(bands.values()))
        if not self.recipe.delayed and not torch.equal(self.scale, old_scale):
            # A small factor on the whole weight changes only its scale, and most masters would still fit.
            ratio, block = self.scale / old_scale, self.recipe.weight_block
            ratios = [ratio[top // block.rows :][: len(bands[top].scale)] if block else ratio for top in held]
            scaled = [m._replace(read=partial(_times, m, r)) for m, r in zip(masters, ratios, strict=True)]
            if all(torch.equal(kept(), m.read()) for kept, m in zip(check(scaled), scaled, strict=True)):
                for piece, each in zip(held.values(), scaled, strict=True):
                    piece.write(each.read())
                return
        for piece, read in zip(held.values(), check(masters), strict=True):
            if not torch.equal(kept := read(), piece.read()):
                piece.write(kept)

    def unrounded_values(self) -> torch.Tensor:
        return torch.cat([read().reshape(-1) for read in self.unrounded_bands()]).view(self.data.shape)

    def unrounded_bands(self) -> list[Read]:
        if not self._took_over:  # not before now: an earlier optimizer may still have held the weight
            self._took_over, left = True, vars(self._tensor).get(LEFT_MASTER)
            self.master = left if left is not None and left.values.device == self.data.device else None
        self.sync_user_writes()
        get_initial = getattr(self._tensor, "get_high_precision_init_val", lambda: None)
        if self.master is not None or (initial := get_initial()) is None:
            return super().unrounded_bands()
        flats = [initial[rows].reshape(-1) for rows in self.bands()]
        bands, device = list(map(self.band, self.bands())), self.data.device
        masters = [
            Masters(band, slice(None), partial(flat.to, device, torch.float32))
            for band, flat in zip(bands, flats, strict=True)
        ]
        return reconciled(self.recipe, bands, masters)  # a load may have come since

    def cast_from(self, values: torch.Tensor) -> None:
        self.cast_in_bands(values)

    def cast_band(self, rows: slice, values: torch.Tensor, amax: torch.Tensor | None) -> None:
        block = self.recipe.weight_block
        if self.recipe.is_like_ours:
            super().cast_band(rows, values, amax)
        else:
            if amax is None or block is not None:
                amax = reconcile.amax(values.float().abs(), block)
            band = self.band(rows)
            band.scale.copy_(self.scale_for(amax).view(band.scale.shape))
            _encode(band, values)
        if rows.stop == len(self.data):
            self.copy_to_tensor()

    def scale_for(self, amax: torch.Tensor) -> torch.Tensor:
        """Under delayed scaling, it also tells the quantizer of the amax."""
        recipe = self.recipe
        if recipe.is_like_ours:
            return super().scale_for(amax)
        fp8_max = torch.full_like(amax, 0 if recipe.power_of_two else recipe.weight.max_value)
        scale = te_scale(amax.clamp(min=recipe.least_amax), recipe.weight.max_exponent, fp8_max)
        if recipe.delayed:  # the present scale stays, unless the values have outgrown it
            scale = torch.where(scale > self.scale * (1 + SLACK), scale, self.scale)
            self.quantizer_state()[1].clamp_(min=amax)
        return scale

    def cast_with(self, values: torch.Tensor, scale: torch.Tensor) -> None:
        self.scale.copy_(scale.view(self.scale.shape))
        for rows in self.bands():
            _encode(self.band(rows), values[rows])
        self.copy_to_tensor()

    def drop_initial_values(self) -> None:
        drop_initial_values(self._tensor)

    def release(self) -> None:
        super().release()
        if self.master is not None:
            vars(self._tensor)[LEFT_MASTER] = self.master

    def copy_from_tensor(self) -> None:
        tensor, moved = self._tensor, not self.is_in_place()
        data, scale = (getattr(tensor, name) for name in self._fields[:2])
        if moved and data is not None:
            if unsupported_reason(tensor) or _recipe(tensor) != self.recipe:
                raise UsageError(
                    "A Transformer Engine weight was given a tensor of another recipe after the optimizer "
                    "was built. Write its values with weight.copy_(), or build a new optimizer."
                )
            self.data.copy_(data)
            self.te_scale_view().copy_(scale.view(()) if self._grid is None else _corner(scale, self._grid))
        # A block of zeros gets the exponent byte 0, which is no normal FP32 number.
        self.scale.copy_(self.te_scale_view().clamp(min=1) if self._is_mx else self.te_scale_view())
        if moved:
            if self.transposed is not None:
                self.transposed.copy_(self.data.t())
            self.copy_to_tensor()

    def copy_to_tensor(self) -> None:
        """Bring all that TE's matmuls read up to date, in place."""
        tensor, fields = self._tensor, self._fields
        if self._columnwise[0] is None and self.is_in_place():  # a first backward may have made one
            self._columnwise = self._columnwise_now()
        columnwise, columnwise_scale = self._columnwise
        self.te_scale_view().copy_(self.scale)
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
        for rows in self.bands():
            values = kernels.dequantize(
                self.data[rows], self.scale[rows], fmt, torch.bfloat16, MX_BLOCK
            )  # exact
            _, _, codes, scale = kernels.quantize(values, fmt, data=False, transposed=True, block=MX_BLOCK)
            assert codes is not None and scale is not None
            columnwise[rows].copy_(codes.t())
            _corner(padded_scale[rows.start // MX_BLOCK.columns :], scale.shape[::-1]).copy_(scale.t())


def _corner(padded: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return padded[: shape[0], : shape[1]]


def _encode(band: Fp8Storage, values: torch.Tensor) -> None:
    """Cast `values` into a band, with the scales that it has."""
    scales = reference.expand_scales(band.scale, band.recipe.weight_block, band.data.shape)
    band.data.copy_(reference.encode(values.float() * scales.reciprocal(), band.recipe.weight))
    if band.transposed is not None:
        band.transposed.copy_(band.data.t())


def _times(masters: Masters, ratio: torch.Tensor) -> torch.Tensor:
    return masters.read() * masters.band.element_scales(ratio)[masters.span]
