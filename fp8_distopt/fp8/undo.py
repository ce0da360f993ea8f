"""Recognizes a write that undoes earlier edits of an FP8 weight, such as an unmerge or the end of a swap.

Rounding would otherwise leave a trace in the master, and keep a frozen base in full precision.
"""

from __future__ import annotations

import zlib
from dataclasses import dataclass

import torch

from fp8_distopt.fp8.edit import Edit
from fp8_distopt.fp8.master import MasterPiece
from fp8_distopt.fp8.storage import Fp8Storage
from fp8_distopt.kernels import reference
from fp8_distopt.recipes import Recipe
from fp8_distopt.runtime.tensors import host_bytes

_HOST = torch.device("cpu")
_FP32_ROUNDING = 2.0**-21  # of a few operations
# What a product with a matrix and then with its inverse may leave, as a share of the weight and of the edit.
_OF_THE_WEIGHT, _OF_THE_EDIT = 2.0**-16, 2.0**-7


@dataclass(frozen=True)
class PackedOrigin:
    """An origin in host memory, with a checksum in place of its codes, which are whole on every rank.

    A write that returns to it brings the codes along: they are the cast of its values with the old scale.
    """

    checksum: int
    scale: torch.Tensor
    recipe: Recipe
    master: MasterPiece | None
    edit: Edit | None

    def unpacked(self, values: torch.Tensor) -> Fp8Storage | None:
        """Return the origin, if these values round to its codes."""
        recipe, scale = self.recipe, self.scale.to(values.device)
        scales = reference.expand_scales(scale, recipe.weight_block, values.shape)
        codes = reference.encode(values.float() / scales, recipe.weight)
        if _checksum(codes) != self.checksum:
            return None
        master = self.master and self.master.copy_to(values.device)
        return Fp8Storage(codes, scale, None, None, recipe, master, self.edit)


def packed(origin: Fp8Storage | PackedOrigin, dtype: torch.dtype) -> Fp8Storage | PackedOrigin:
    """Pack it, unless what the program could have read of it does not give its codes, as FP16 may not."""
    if isinstance(origin, PackedOrigin):
        return origin
    master = origin.master and origin.master.copy_to(_HOST)
    result = PackedOrigin(_checksum(origin.data), origin.scale.cpu(), origin.recipe, master, origin.edit)
    return origin if result.unpacked(origin.read(dtype)) is None else result


def _checksum(codes: torch.Tensor) -> int:
    return zlib.crc32(host_bytes(codes.masked_fill(codes == 0x80, 0)))  # minus zero equals zero


def undone_to(
    fp8: Fp8Storage,
    before: torch.Tensor,
    after: torch.Tensor,
    written: torch.Tensor | None,
    dtype: torch.dtype,
) -> Fp8Storage | None:
    """Return the origin that a write from the FP32 values `before` to `after` has returned to, if any.

    `written` is what the program gave, in the weight's dtype, if the write was no arithmetic in place.
    """
    if (edit := fp8.edit) is None:
        return None
    candidates = (o.unpacked(after) if isinstance(o, PackedOrigin) else o for o in reversed(edit.origins))
    origins = [origin for origin in candidates if origin is not None]
    for origin in origins:
        if written is not None and torch.equal(written, origin.read(dtype)):
            return origin
    for origin in origins:
        if _is_back(edit, origin, before, after, dtype, written is not None, fp8.in_training):
            return origin
    return None


def _is_back(
    edit: Edit,
    origin: Fp8Storage,
    before: torch.Tensor,
    after: torch.Tensor,
    dtype: torch.dtype,
    overwrites: bool,
    in_training: bool,
) -> bool:
    first, eps = origin.start_values(), torch.finfo(dtype).eps
    errors = (after - first).abs()
    # The last write came in the weight's dtype, as a safe merge does, and was rounded to it.
    follows_write = edit.was_written and not overwrites
    rounding = before.abs() * (eps * follows_write)
    # Each element has its own bound, since a small update may be far below the rounding of an outlier.
    allowed = (first.abs() + edit.largest_change) * _FP32_ROUNDING + rounding
    if not in_training and not edit.has_scaled:  # an average scales its weights, and a merge does not
        allowed += edit.largest_change * eps  # PEFT unmerges with operands that it has rounded to the dtype
        if not (origin.master and origin.master.learned):  # a base has no updates to lose
            if follows_write and (errors <= rounding).all():
                return True
            if overwrites:
                inverting = (first.abs().max() * _OF_THE_WEIGHT).clamp(max=edit.largest_change * _OF_THE_EDIT)
                allowed += inverting + first.abs() * eps
    # A tiny edit is close too, but has not come back from further away.
    return bool((errors.max() < (before - first).abs().max() / 2) & (errors <= allowed).all())
