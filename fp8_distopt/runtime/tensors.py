"""How tensors lie in memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import nn

from fp8_distopt.runtime import devices


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory is simply its elements."""
    wrapper = hasattr(tensor, "__tensor_flatten__") or nn.parameter.is_lazy(tensor)
    quantized = tensor.is_quantized or type(tensor).dequantize is not torch.Tensor.dequantize
    return tensor.layout == torch.strided and not wrapper and not quantized and not tensor.is_meta


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill one stretch of memory, in any order."""
    if tensor.is_contiguous():
        return True
    by_stride = sorted(zip(tensor.stride(), tensor.shape, strict=True))
    filled = 1
    for stride, size in by_stride:
        if size != 1 and stride != filled:
            return False
        filled *= size
    return True


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(torch.empty(shape, device="meta").stride())


def with_strides(flat: torch.Tensor, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    """A dense view. XLA has no strides, and its `as_strided` would read from the start of the storage."""
    return flat.view(shape) if devices.is_traced(flat.device) else flat.as_strided(shape, strides)


def in_memory_order(dense: torch.Tensor) -> torch.Tensor:
    """A flat view."""
    return dense.view(-1) if dense.is_contiguous() else dense.as_strided((dense.numel(),), (1,))


def host_bytes(tensor: torch.Tensor) -> memoryview:
    """Of the elements in their logical order. It is the tensor's own memory, if that is such a run."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy().data


def is_same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    """`is_set_to`, for tensors of one shape, without an operator that some devices lack."""
    same_place = (a.storage_offset(), a.stride()) == (b.storage_offset(), b.stride())
    return same_place and a.untyped_storage() is b.untyped_storage()


def overlapping_pairs(tensors: Sequence[torch.Tensor]) -> Iterator[tuple[int, int]]:
    """Positions of dense tensors that share elements. Each such tensor is in at least one pair."""
    extents = sorted(
        (tensor.untyped_storage()._cdata, int(tensor.storage_offset()) * tensor.itemsize, position)
        for position, tensor in enumerate(tensors)
        if is_ordinary(tensor) and tensor.numel() and is_dense(tensor) and _tells_its_place(tensor)
    )
    reach, reacher = (0, 0), 0  # the furthest (storage, byte) so far, and the tensor that ends there
    for storage, start, position in extents:
        if (storage, start) < reach:
            yield reacher, position
        if (end := (storage, start + tensors[position].nbytes)) > reach:
            reach, reacher = end, position


def _tells_its_place(tensor: torch.Tensor) -> bool:
    return not devices.is_traced(tensor.device) or tensor.nbytes == tensor.untyped_storage().nbytes()
