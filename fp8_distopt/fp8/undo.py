"""Recognizes a write that undoes earlier edits of an FP8 weight, such as an unmerge or the end of a swap.

FP32's own rounding would otherwise leave a trace in the master, and keep a frozen base in full precision.
"""

from __future__ import annotations

import torch

from fp8_distopt.fp8.edit import Edit
from fp8_distopt.fp8.storage import Fp8Storage

# What may be left, as a share of the largest value.
_AFTER_SUBTRACTING = 2.0**-20  # a few times FP32's rounding
_AFTER_INVERTING = 2.0**-16  # from a product with a matrix and then with its inverse
_OF_THE_EDIT = 2.0**-7  # and as a share of the edit. The second half of an average's update leaves more.


def undone_by_writing(edit: Edit, written: torch.Tensor) -> Fp8Storage | None:
    """Return the origin whose values these are, exactly as the program could have read them."""
    return next((o for o in edit.origins if torch.equal(written, o.read(written.dtype))), None)


def undone_up_to_rounding(
    fp8: Fp8Storage, before: torch.Tensor, after: torch.Tensor, dtype: torch.dtype, overwrites: bool
) -> tuple[Fp8Storage | None, float]:
    """Return the last origin if the FP32 values `after` are back there, and their distance from it."""
    edit = fp8.edit
    assert edit is not None
    origin: Fp8Storage = edit.origins[-1]
    first, eps = origin.start_values(), torch.finfo(dtype).eps
    errors, largest = (after - first).abs(), first.abs().max()
    distance = float(errors.max())
    # The last write came in the weight's dtype, as a safe merge does, and was rounded to it.
    rounding = before.abs() * (eps if edit.was_written and not overwrites else 0.0)
    allowed = largest * _AFTER_SUBTRACTING + rounding
    if not fp8.in_training and not (origin.master and origin.master.learned):
        # A base has no small updates to lose, and PEFT unmerges with operands that it rounded to the dtype.
        if edit.was_written and not overwrites and (errors <= rounding).all():
            return origin, distance
        allowed += (largest * _AFTER_INVERTING).clamp(max=edit.distance * _OF_THE_EDIT)
        allowed += ((before - first).abs() + first.abs() * overwrites) * eps
    # A tiny edit is close too, but has not come back from further away.
    return origin if distance < edit.distance / 2 and (errors <= allowed).all() else None, distance
