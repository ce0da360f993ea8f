"""Checking that every rank holds the same weights."""

from __future__ import annotations

import zlib
from collections.abc import Iterable

import torch

from fp8_distopt.comm.agreement import first_difference
from fp8_distopt.comm.control import ControlGroup
from fp8_distopt.fp8.lookup import foreign_storage_of
from fp8_distopt.fp8.weight import Fp8Weight
from fp8_distopt.runtime.tensors import host_bytes


def differing_weight(control: ControlGroup, named: Iterable[tuple[str, torch.Tensor]]) -> str | None:
    """Collective. Names the first weight whose bits differ between two ranks."""
    if control.size == 1:
        return None
    return first_difference(control, [f"'{name}' with hash {_hash(weight):08x}" for name, weight in named])


def _hash(weight: torch.Tensor) -> int:
    tensors: list[torch.Tensor | None] = [weight]
    if isinstance(weight, Fp8Weight):
        tensors = [weight.codes, weight.scale, weight.transposed_codes, weight.transposed_scale]
    elif (fp8 := foreign_storage_of(weight)) is not None:
        tensors = [fp8.data, fp8.scale]  # a rank that has run no backward may lack the transpose
    value = 0
    for tensor in tensors:
        if tensor is not None:
            value = zlib.crc32(host_bytes(tensor), value)
    return value
