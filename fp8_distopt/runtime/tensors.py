"""Small helpers for tensors: queries and views of their memory layout, and index tables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

from fp8_distopt.runtime import devices
from fp8_distopt.runtime.bits import bitcast
from fp8_distopt.runtime.torch_private import FakeTensor, storage_id


def is_plain(tensor: torch.Tensor) -> bool:
    """Return whether this is a plain strided tensor with data: not sparse, quantized, lazy or a wrapper."""
    wrapper = hasattr(tensor, "__tensor_flatten__") or nn.parameter.is_lazy(tensor)
    quantized = tensor.is_quantized or type(tensor).dequantize is not torch.Tensor.dequantize
    return tensor.layout == torch.strided and not wrapper and not quantized and not tensor.is_meta


def has_values(tensor: torch.Tensor) -> bool:
    """Return whether it can be read on the host, as a meta or fake tensor cannot."""
    return not tensor.is_meta and not isinstance(tensor, FakeTensor)


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Like `torch.equal` for tensors of one 16- or 32-bit dtype, except that a NaN equals itself."""
    integers = torch.int16 if a.itemsize == 2 else torch.int32
    return torch.equal(bitcast(a, integers), bitcast(b, integers))


def repeat_each(values: Sequence[int], counts: Sequence[int], device: torch.device) -> torch.Tensor:
    """Return an int32 vector that holds each value as many times as its count says."""
    # XLA would fall back to the host anyway, which is not safe between threads: see `xla.register_fallbacks`.
    where = torch.device("cpu") if devices.is_xla(device) else device
    numbers, repeats = (torch.tensor(each, dtype=torch.int32, device=where) for each in (values, counts))
    return numbers.repeat_interleave(repeats, output_size=sum(counts)).to(device)


@contextmanager
def writing_like(tensor: torch.Tensor | None) -> Iterator[None]:
    """Turn autograd off, and inference mode too unless `tensor` was made in it.

    Tensors that are made in the block can then be written and saved wherever `tensor` can.
    """
    inference = tensor is not None and tensor.is_inference()
    switches = inference != torch.is_inference_mode_enabled()
    with torch.inference_mode(inference) if switches else nullcontext(), torch.no_grad():
        yield


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether the elements fill one contiguous range of memory, in any order."""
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
    """Return a dense view of `flat`. XLA has no strides, and its `as_strided` ignores a view's offset."""
    return flat.view(shape) if devices.is_xla(flat.device) else flat.as_strided(shape, strides)


def in_memory_order(dense: torch.Tensor) -> torch.Tensor:
    """Return a flat view of a dense tensor, in the order in which its elements are stored."""
    return dense.view(-1) if dense.is_contiguous() else dense.as_strided((dense.numel(),), (1,))


def host_bytes(tensor: torch.Tensor) -> memoryview:
    """Return the elements' bytes in row-major order, without a copy for a contiguous CPU tensor."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy().data


def is_same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Like `a.is_set_to(b)` for tensors of one shape. Some devices lack that operator."""
    same_place = (a.storage_offset(), a.stride()) == (b.storage_offset(), b.stride())
    return same_place and a.untyped_storage() is b.untyped_storage()


def overlapping_pairs(tensors: Sequence[torch.Tensor]) -> Iterator[tuple[int, int]]:
    """Yield index pairs of dense tensors that share memory. Each such tensor is in at least one pair."""
    extents = sorted(
        (storage_id(tensor.untyped_storage()), int(tensor.storage_offset()) * tensor.itemsize, position)
        for position, tensor in enumerate(tensors)
        if is_plain(tensor) and tensor.numel() and is_dense(tensor) and _has_known_offset(tensor)
    )
    max_end, max_position = (0, 0), 0  # the furthest (storage, byte) so far, and the tensor that ends there
    for storage, start, position in extents:
        if (storage, start) < max_end:
            yield max_position, position
        if (end := (storage, start + tensors[position].nbytes)) > max_end:
            max_end, max_position = end, position


def _has_known_offset(tensor: torch.Tensor) -> bool:
    """Return whether `storage_offset()` is reliable. XLA reports none for a view of part of a storage."""
    return not devices.is_xla(tensor.device) or tensor.nbytes == tensor.untyped_storage().nbytes()
