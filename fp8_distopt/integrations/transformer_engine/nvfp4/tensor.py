"""Transformer Engine's `NVFP4Tensor`.

It has a rowwise copy of the matrix for forward, and usually a columnwise one for backward, which is stored
transposed. Each copy has its codes, an amax, and a padded scale for every 16 elements of a stored row. With
blocks of 16x16, 16 rows repeat each scale, and the two copies hold the same numbers. With blocks of 1x16,
the columnwise copy is a second quantization.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import torch

from fp8_distopt.comm.transport import Transport
from fp8_distopt.errors import UsageError
from fp8_distopt.integrations.transformer_engine.nvfp4 import codec
from fp8_distopt.integrations.transformer_engine.nvfp4.codec import BLOCK
from fp8_distopt.optim.buffers.external_fp8 import ExternalWeight
from fp8_distopt.runtime import slabs

CLASS_NAME = "NVFP4Tensor"
_ROWWISE, _COLUMNWISE = (
    (f"_{side}_data", f"_{side}_scale_inv", f"_amax_{side}") for side in ("rowwise", "columnwise")
)


def unsupported_variant(tensor: Any) -> str | None:
    """Name what sets the tensor apart from those that `NVFP4BlockScaling` makes by default."""
    quantizer = tensor._quantizer
    scale_format = getattr(getattr(tensor, "_scale_dtype", None), "name", "kFloat8E4M3")
    variants = {
        "a Hadamard transform": quantizer.with_rht,
        "stochastic rounding": quantizer.stochastic_rounding,
        "4over6 scales": getattr(quantizer, "nvfp4_use_4over6", False),
        "an amax for each row": getattr(quantizer, "row_scaled_nvfp4", False),
        f"scales in {scale_format}": scale_format != "kFloat8E4M3",
        "a lowered largest scale": getattr(quantizer, "nvfp4_e4m3_max", 0) not in (0, 448),
        "no amax": getattr(quantizer, "disable_second_level_scale", False),
    }
    return next((name for name, applies in variants.items() if applies), None)


class Copy(NamedTuple):
    """The rowwise or the columnwise copy, as the tensor stores it."""

    codes: torch.Tensor
    padded_scales: torch.Tensor
    amax: torch.Tensor

    def scales(self, block_rows: int) -> torch.Tensor:
        """View the scales as [rows of blocks, `block_rows`, columns of blocks]."""
        rows, columns = len(self.codes), self.codes.shape[1] * 2 // BLOCK
        return self.padded_scales[:rows, :columns].unflatten(0, (-1, block_rows))

    def write(self, codes: torch.Tensor | None, scales: torch.Tensor, amax: torch.Tensor) -> None:
        """`scales` has one entry for each block. Without `codes`, they are in place already."""
        if codes is not None:
            self.codes.copy_(codes)
        self.scales(len(self.codes) // len(scales)).copy_(scales.unsqueeze(1))
        self.amax.copy_(amax)


class Nvfp4Weight(ExternalWeight):
    """Wraps one supported tensor, without modifying it. All writes keep the addresses that it has now."""

    def __init__(self, tensor: Any) -> None:
        self.tensor, self.shape = tensor, tuple(tensor.shape)
        self.block_rows = _block_rows(tensor)
        self.format_name = f"{tensor.dtype} as NVFP4 in blocks of {self.block_rows}x{BLOCK}"
        self.rowwise, self.columnwise = cast(Copy, _copy_in(tensor, _ROWWISE)), _copy_in(tensor, _COLUMNWISE)

    @property
    def block_scales(self) -> torch.Tensor:
        """A view with one byte for each block of the rowwise copy."""
        return self.rowwise.scales(self.block_rows)[:, 0]

    def stored(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The scales are the amax and then the bytes of the blocks, all in FP32."""
        return self.rowwise.codes, torch.cat([self.rowwise.amax.view(1), self.block_scales.reshape(-1)])

    def move_codes(self, memory: torch.Tensor) -> None:
        self.copy_from_tensor()
        self.rowwise = self.rowwise._replace(
            codes=memory.view_as(self.rowwise.codes).copy_(self.rowwise.codes)
        )
        self._point_tensor()

    def copy_from_tensor(self) -> None:
        """Copy from any memory that the tensor has been pointed at, and point it back."""
        tensor = self.tensor
        swizzled = getattr(tensor, "_with_gemm_swizzled_scales", False)
        if swizzled or unsupported_variant(tensor) or _block_rows(tensor) != self.block_rows:
            raise UsageError(
                "A Transformer Engine weight was given a tensor of another recipe after the optimizer "
                "was built. Write its values with weight.copy_(), or build a new optimizer."
            )
        rowwise, columnwise = _copy_in(tensor, _ROWWISE), _copy_in(tensor, _COLUMNWISE)
        self.columnwise = self.columnwise or columnwise  # a first backward may have made one
        for held, now in ((self.rowwise, rowwise), (self.columnwise, columnwise)):
            for ours, theirs in zip(held or (), now or (), strict=False):
                if theirs is not ours:
                    ours.copy_(theirs)
        if columnwise is None and self.block_rows == BLOCK:  # writes have missed a copy that was dropped
            self.transpose_rowwise()
        self._point_tensor()

    def broadcast(self, transport: Transport) -> None:
        self.copy_from_tensor()
        for part in (*self.rowwise, *(self.columnwise or () if self.block_rows == 1 else ())):
            transport.broadcast(part)
        if self.block_rows == BLOCK:
            self.transpose_rowwise()

    def transpose_rowwise(self) -> None:
        """Derive the columnwise copy of a weight with square blocks."""
        if self.columnwise is not None:
            self.transpose_codes(self.rowwise.codes)
            self.columnwise.write(None, self.block_scales.t(), self.rowwise.amax)

    def transpose_codes(self, codes: torch.Tensor) -> None:
        """Write codes that are in the weight's own order into the columnwise copy."""
        assert self.columnwise is not None
        for rows in self.bands():
            self.columnwise.codes[:, rows.start // 2 : rows.stop // 2].copy_(codec.transpose(codes[rows]))

    def bands(self) -> list[slice]:
        return slabs.bands(self.shape, self.rowwise.codes.device)

    def dequantize(self, dtype: torch.dtype) -> torch.Tensor:
        return self._decode(slice(None)).to(dtype)

    def unrounded_values(self) -> torch.Tensor:
        return torch.cat([read() for read in self.unrounded_bands()])

    def unrounded_bands(self) -> list[Callable[[], torch.Tensor]]:
        """Read the values that the tensor was initialized from, if it has kept them. They may be stale."""
        initial = getattr(self.tensor, "get_high_precision_init_val", lambda: None)()
        if initial is None:
            return [partial(self._decode, rows) for rows in self.bands()]
        return [partial(initial[rows].to, self.rowwise.codes.device, torch.float32) for rows in self.bands()]

    def cast_from(self, values: torch.Tensor) -> None:
        values = values.float()
        amax = values.abs().amax().view(1)
        for copy, matrix in ((self.rowwise, values), (self.columnwise, values.t())):
            if copy is not None:
                block_amax = self._in_blocks(matrix).abs().amax(dim=(1, 3))
                self._cast(copy, matrix, codec.block_scales(block_amax, amax), amax)

    def cast_with(self, values: torch.Tensor, scale: torch.Tensor) -> None:
        """A tensor that has these values already is left alone, since its columnwise copy is more exact."""
        if torch.equal(values, self.dequantize(values.dtype)):
            return
        self.cast_from(values)
        if len(scale) == 1 + self.block_scales.numel():
            amax, scales = scale[:1].to(values.device), scale[1:].to(values.device, torch.uint8)
            self._cast(self.rowwise, values.float(), scales.view(self.block_scales.shape), amax)
            self.rowwise.codes.bitwise_or_(codec.signs(values))
            if self.block_rows == BLOCK:
                self.transpose_rowwise()

    def _decode(self, rows: slice) -> torch.Tensor:
        units = codec.units(self.rowwise.scales(1)[rows], self.rowwise.amax).view(-1, 1)
        numbers = codec.decode(codec.unpack(self.rowwise.codes[rows])).view(-1, BLOCK)
        return (numbers * units).view(-1, self.shape[1])

    def _cast(self, copy: Copy, matrix: torch.Tensor, scales: torch.Tensor, amax: torch.Tensor) -> None:
        scaled = self._in_blocks(matrix) * codec.multipliers(scales, amax)[:, None, :, None]
        copy.write(codec.pack(codec.encode(scaled).view(matrix.shape)), scales, amax)

    def _in_blocks(self, matrix: torch.Tensor) -> torch.Tensor:
        return matrix.contiguous().view(-1, self.block_rows, matrix.shape[1] // BLOCK, BLOCK)

    def _point_tensor(self) -> None:
        for names, copy in ((_ROWWISE, self.rowwise), (_COLUMNWISE, self.columnwise)):
            vars(self.tensor).update(zip(names, copy or (), strict=False))


def _block_rows(tensor: Any) -> int:
    return BLOCK if tensor._quantizer.with_2d_quantization else 1


def _copy_in(tensor: Any, names: tuple[str, ...]) -> Copy | None:
    parts = [getattr(tensor, name) for name in names]
    return None if any(part is None for part in parts) else Copy(*parts)
