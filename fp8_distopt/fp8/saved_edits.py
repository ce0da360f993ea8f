"""Resuming from state dicts that were saved between an edit of an FP8 weight and its next step.

The model's state dict then holds the edited values, and the optimizer's holds the masters, whose cast differs
from them. Whichever is loaded second would overwrite the other. So the optimizer's state dict has checksums
by which the model's values are recognized. Those then set the codes, and leave the masters alone.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from fp8_distopt.fp8.edit import Edit
from fp8_distopt.fp8.storage import Fp8Storage
from fp8_distopt.runtime.tensors import host_bytes


class EditChecksums(NamedTuple):
    """Both are 0 if the weight has no edit."""

    values: int = 0  # as the model's state dict holds them
    rounded: int = 0  # as a load leaves them


def edit_checksums(fp8: Fp8Storage | None, dtype: torch.dtype) -> EditChecksums:
    if fp8 is None or fp8.edit is None or not fp8.in_training:
        return EditChecksums()
    fp8.wait()  # which drops an edit that a step has consumed
    if fp8.edit is None:
        return EditChecksums()
    return EditChecksums(_checksum(fp8.read(dtype)), _checksum(fp8.decode(torch.float32)))


@contextmanager
def loading_masters(fp8: Fp8Storage, saved: EditChecksums) -> Iterator[None]:
    """Keep the codes through the block if the model was loaded first. Its load may also come afterwards."""
    fp8.wait()
    is_loaded = _checksum(fp8.decode(torch.float32)) == saved.rounded
    earlier = (fp8.data.clone(), fp8.scale.clone()) if is_loaded else None
    yield
    if earlier is not None:
        fp8.set_codes(*earlier)
        fp8.edit = Edit(None, rounded=True, step=fp8.step_count)
    fp8.saved_edit = saved.values, fp8.generation


def resume_edit(fp8: Fp8Storage, values: torch.Tensor) -> bool:
    """If these are the values that were saved with the loaded masters, show them, and return True."""
    saved, fp8.saved_edit = fp8.saved_edit, None
    if saved is None or fp8.master is None or saved != (_checksum(values), fp8.generation):
        return False
    fp8.cast_from(fp8.master.nearest(values.float()))
    fp8.edit = Edit(values.float(), step=fp8.step_count)
    if fp8.dense_aliases is not None:
        fp8.dense_aliases.push(fp8)
    return True


def _checksum(values: torch.Tensor) -> int:
    return zlib.crc32(host_bytes(values)) + 1
