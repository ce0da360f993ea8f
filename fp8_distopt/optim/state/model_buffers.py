"""Makes the model's floating-point buffers, such as BatchNorm's statistics, follow rank 0 at each step."""

import weakref
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from fp8_distopt.comm.agreement import first_difference
from fp8_distopt.errors import RankMismatchError, UsageError
from fp8_distopt.optim.options import Context
from fp8_distopt.runtime import devices, torch_private
from fp8_distopt.runtime.tensors import host_bytes, is_plain


@dataclass
class _Slot:
    """Where a buffer is. It is looked up at each step, since a module may assign a new tensor to it."""

    path: str
    module: weakref.ref[nn.Module]
    name: str
    is_persistent: bool
    may_be_constant: bool  # it is not persistent, and has not been seen to change
    last_seen: tuple[weakref.ref[torch.Tensor], int] | None = None

    def tensor(self, device: torch.device) -> torch.Tensor | None:
        found = getattr(self.module(), self.name, None)
        if not isinstance(found, torch.Tensor) or found.device != device or not is_plain(found):
            return None
        is_expanded = any(
            size > 1 and not step for size, step in zip(found.shape, found.stride(), strict=True)
        )
        return None if is_expanded or not found.numel() else found

    def note_changes(self, tensor: torch.Tensor) -> None:
        version = 0 if tensor.is_inference() else torch_private.version_counter(tensor)
        if self.last_seen is not None and (self.last_seen[0]() is not tensor or self.last_seen[1] != version):
            self.may_be_constant = False
        self.last_seen = weakref.ref(tensor), version


class ModelBuffers:
    """Building it is collective. A module's other buffers, such as a counter, go with its floating ones.

    Constant buffers, such as masks, are not sent. On a CPU the ranks compare checksums to find them. An
    accelerator is never read, so there a buffer counts as constant if it is not persistent and torch has
    counted no write to it. That count alone would miss BatchNorm's kernels, and writes through `.data`.
    With `same_program`, only the first step compares. Later ones send what it sent, and persistent buffers.
    """

    def __init__(self, model: nn.Module | None, device: torch.device, context: Context) -> None:
        self._context, self._device, self._slots = context, device, list[_Slot]()
        self._fixed: list[int] | None = None  # with `same_program`: the layout of each buffer to send, or 0
        is_wanted = context.options.broadcast_buffers and context.options.broadcast_unmanaged
        if model is None or not is_wanted or context.mesh.world.size == 1:
            return
        for prefix, module in model.named_modules():
            buffers = torch_private.own_buffers(module)
            if any(tensor is None or tensor.is_floating_point() for _, tensor, _ in buffers):
                for name, _, is_persistent in buffers:
                    slot = _Slot(
                        f"{prefix}.{name}".lstrip("."),
                        weakref.ref(module),
                        name,
                        is_persistent,
                        not is_persistent,
                    )
                    if (tensor := slot.tensor(device)) is not None:
                        slot.note_changes(tensor)
                    self._slots.append(slot)
        lines = [f"the buffer '{slot.path}'" for slot in self._slots]
        if difference := first_difference(context.mesh.control, lines):
            raise RankMismatchError(
                f"{difference} Build the same model on every rank, or pass broadcast_buffers=False."
            )

    def broadcast(self) -> None:
        """Collective. Send one message per dtype. A buffer whose shape differs by rank stays as it is."""
        if not self._slots:
            return
        tensors = [slot.tensor(self._device) for slot in self._slots]
        wanted = (
            self._compare(tensors) if self._fixed is None else self._follow_first_step(tensors, self._fixed)
        )
        by_dtype = defaultdict(list)
        for tensor, is_wanted in zip(tensors, wanted, strict=True):
            if tensor is not None and is_wanted:
                by_dtype[tensor.dtype].append(tensor.detach())
        for same_dtype in by_dtype.values():
            self._send(same_dtype)

    def _compare(self, tensors: Sequence[torch.Tensor | None]) -> list[bool]:
        """Collective. Flag the buffers that have the same layout on all ranks, and maybe other values."""
        slots = self._slots
        own = [value for pair in zip(slots, tensors, strict=True) for value in self._describe(*pair)]
        reply = self._context.mesh.control.all_reduce_max([*own, *(-value for value in own)])
        differs = [high != -low for high, low in zip(reply[: len(own)], reply[len(own) :], strict=True)]
        wanted = [
            in_values and not in_layout
            for in_layout, in_values in zip(differs[::2], differs[1::2], strict=True)
        ]
        if self._context.options.same_program:
            self._fixed = [
                layout * (is_wanted or (slot.is_persistent and not in_layout))
                for slot, layout, in_layout, is_wanted in zip(
                    slots, own[::2], differs[::2], wanted, strict=True
                )
            ]
        if not any(reply[: len(own) : 2]):  # all are None, as in a BatchNorm that tracks no statistics
            self._slots = []
        return wanted

    def _follow_first_step(self, tensors: Sequence[torch.Tensor | None], layouts: list[int]) -> list[bool]:
        for slot, tensor, layout in zip(self._slots, tensors, layouts, strict=True):
            if layout not in (0, _layout_of(tensor)):
                raise UsageError(
                    f"The buffer '{slot.path}' has changed its shape or dtype since the first step, which "
                    "same_program=True cannot follow. Remove that, or pass broadcast_buffers=False."
                )
        return list(map(bool, layouts))

    def _describe(self, slot: _Slot, tensor: torch.Tensor | None) -> tuple[int, int]:
        """Return a hash of the layout, and a number that differs between ranks if the values may."""
        if tensor is None:
            return 0, 0
        layout = _layout_of(tensor)
        if devices.is_host(self._device) and not self._context.cuda_graphs.is_capturing:
            return layout, zlib.crc32(host_bytes(tensor))
        slot.note_changes(tensor)
        return layout, 0 if slot.may_be_constant else self._context.mesh.world.rank + 1

    def _send(self, tensors: list[torch.Tensor]) -> None:
        world, source = self._context.mesh.world, self._context.join.leader
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        if source == 0:
            world.broadcast(flat)
        else:  # under Join, rank 0 has run out of inputs
            raw = flat.view(torch.uint8) * (world.rank == source)
            world.all_reduce(raw, "max")
            flat = raw.view(flat.dtype)
        if world.rank != source:
            parts = flat.split([tensor.numel() for tensor in tensors])
            values = [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
            with torch.inference_mode(any(tensor.is_inference() for tensor in tensors)):
                torch_private.foreach_copy_(tensors, values)


def _layout_of(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else zlib.crc32(f"{tensor.dtype} {tuple(tensor.shape)}".encode()) + 1
