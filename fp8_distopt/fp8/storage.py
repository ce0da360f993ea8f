"""The storage of one FP8 weight, shared by an `Fp8Weight` and all its views.

Terms: the *codes* (`data`) are the FP8 bytes, and value = code * scale. The *transpose cache* holds the
transposed codes for backward. The *master* is the high-precision copy in which updates accumulate.

States:
- Unowned (`owner` is None). The master is complete, and a write edits it directly. It is None for a frozen
  weight that holds no updates. It outlives an optimizer, so that the next one loses no precision.
- Owned by an optimizer. The tensors are views of its buffers, and the master is this rank's slice. A write
  sets the codes from the dequantized values, which all ranks share, and then fits the master to them.

Invariants:
- The codes are the cast of the master, and the transpose cache is derived from the codes.
- An all-gather may be writing the codes, scales and cache, so call `wait()` before reading them.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, cast

import torch

from fp8_distopt.errors import UsageError
from fp8_distopt.fp8.master import MasterPiece, round_within
from fp8_distopt.fp8.matmul import GradTarget, multiplies_natively
from fp8_distopt.kernels import reference, select_kernels, traceable
from fp8_distopt.kernels.interface import Kernels
from fp8_distopt.recipes import MX_BLOCK, DelayedScaling, Recipe
from fp8_distopt.runtime import devices
from fp8_distopt.runtime.torch_private import version_counter

_OVERWRITES_BEFORE_WARNING = 5

# Indices into a layer's delayed scales and amaxes.
WEIGHT_SLOT, ACTIVATION_SLOT, GRADIENT_SLOT = range(3)
DELAYED_SLOTS = 3

_Tensors = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor | None]


class OwnerCallbacks(Protocol):
    """The callbacks of the optimizer that owns a weight."""

    kernels: Kernels

    def wait(self) -> None:
        """Finish this weight's all-gather, if one is in flight."""

    def gradient_target(self) -> GradTarget | None:
        """Return where this backward may write the weight's gradient directly, or None if it may not."""


@dataclass(eq=False)
class Fp8Storage:
    data: torch.Tensor  # uint8 [rows, columns]
    scale: torch.Tensor  # 0-d FP32, or one for each block
    transposed: torch.Tensor | None  # uint8 [columns, rows]
    transposed_scale: torch.Tensor | None  # only MXFP8's transpose has scales of its own
    recipe: Recipe
    master: MasterPiece | None = None
    delayed_scales: torch.Tensor | None = None  # FP32 [DELAYED_SLOTS], which the optimizer sets
    delayed_amaxes: torch.Tensor | None = None  # int32 [DELAYED_SLOTS], which the optimizer reads
    owner: OwnerCallbacks | None = None

    def __post_init__(self) -> None:
        devices.require_supported_mode(self.data.device)
        self.native_matmul = multiplies_natively(self.data.device, self.recipe.input_block)
        if self.delayed_scales is None:
            self._reset_delayed_scales()
        self.aliases: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._exports: list[tuple[weakref.ref[torch.UntypedStorage], torch.Tensor, int]] = []
        self._replacements = 0
        self._snapshot_owner: Callable[[], OwnerCallbacks | None] = lambda: None

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Pickle only the constructor's arguments, because the loading device may have other capabilities."""
        return Fp8Storage, (*self._tensors(), self.recipe, self.master)

    @classmethod
    def quantize(cls, values: torch.Tensor, recipe: Recipe, transpose_cache: bool) -> Fp8Storage:
        values = values.detach().contiguous()
        tensors = _cast(select_kernels("auto", values.device), values, recipe, transpose_cache)
        return cls(*tensors, recipe, MasterPiece(values.view(-1)))

    def _reset_delayed_scales(self) -> None:
        """Drop the delayed scales, so that each tensor is scaled by its current amax."""
        if isinstance(self.recipe, DelayedScaling):
            self.delayed_scales = self.scale.new_zeros(DELAYED_SLOTS)
            self.delayed_amaxes = self.scale.new_zeros(DELAYED_SLOTS, dtype=torch.int32)

    def release(self) -> None:
        """Return to the unowned state."""
        self.owner = None
        self._reset_delayed_scales()

    @property
    def kernels(self) -> Kernels:
        return self.owner.kernels if self.owner else select_kernels("auto", self.data.device)

    def wait(self) -> None:
        if self.owner is not None:
            self.owner.wait()
        if self._exports:
            self._check_exports()

    def dequantize(self, dtype: torch.dtype) -> torch.Tensor:
        self.wait()
        casts = self.kernels if type(self.data) is torch.Tensor else traceable  # as while compiling
        return casts.dequantize(self.data, self.scale, self.recipe.weight, dtype, self.recipe.weight_block)

    def element_scales(self, scale: torch.Tensor) -> torch.Tensor:
        """Expand scales that are shaped like this weight's to one per element, flattened."""
        return reference.expand_scales(scale, self.recipe.weight_block, self.data.shape).reshape(-1)

    def unrounded_values(self) -> torch.Tensor:
        """Return the most precise values that every rank has: the master, unless it is sharded or absent."""
        if self.master is None or self.master.sharded:
            return self.dequantize(torch.float32)
        return self.master.read().view(self.data.shape)

    def copy_to(self, device: torch.device) -> Fp8Storage:
        """Return an independent, unowned copy."""
        self.wait()
        copies = cast(_Tensors, [t if t is None else t.to(device, copy=True) for t in self._tensors()])
        return Fp8Storage(*copies, self.recipe, self.master and self.master.copy_to(device))

    def cast_from(self, values: torch.Tensor) -> None:
        """Quantize `values` into the codes, the scale and the transpose cache, in place."""
        self._overwrite(_cast(self.kernels, values, self.recipe, self.transposed is not None))

    def replace(self, values: torch.Tensor, learned: bool = False) -> None:
        """Make contiguous `values` the master of an unowned weight, and requantize."""
        self.cast_from(values)
        self.master = MasterPiece(values.view(-1), learned=learned)

    def _tensors(self) -> _Tensors:
        return self.data, self.scale, self.transposed, self.transposed_scale

    def _overwrite(self, sources: _Tensors) -> None:
        for target, source in zip(self._tensors(), sources, strict=True):
            if target is not None and source is not None:
                target.copy_(source)

    def export(self, dtype: torch.dtype) -> torch.Tensor:
        """Return a dense copy for a state dict, and track it so that an in-place write to it is reported."""
        values = self.dequantize(dtype)
        if type(values) is torch.Tensor and not values.is_inference():
            watcher = values.detach()  # shares the version counter; the next line drops its memory
            watcher.data = values.new_empty(0)
            self._exports.append((weakref.ref(values.untyped_storage()), watcher, version_counter(values)))
        return values

    def _check_exports(self) -> None:
        if any(version_counter(watcher) != version for _, watcher, version in self._exports):
            self._exports.clear()
            raise UsageError(
                "An FP8 weight's entry in state_dict() was changed in place, but it is a copy, so the weight "
                "did not change. Follow the change with load_state_dict(), or make it on a clone. For an "
                "average of the weights, start from convert_from_fp8(copy.deepcopy(model))."
            )
        self._exports = [export for export in self._exports if export[0]() is not None]

    @contextmanager
    def editing(
        self, dtype: torch.dtype, relative: bool = False, initializes: bool = False
    ) -> Iterator[torch.Tensor]:
        """Yield dense values to modify in place, then write the changes to the codes and the master.

        A `relative` change, such as a decay, shifts the master by the same amount instead of replacing it. A
        change that `initializes` the values, such as a load, does not count as an update.
        """
        if not relative:
            self._exports.clear()  # this may be the load that follows a change to a state dict
        # An unowned weight's master is edited directly, so that small changes accumulate.
        known = self.unrounded_values() if self.owner is None else self.dequantize(dtype)
        before = known.to(dtype)
        after = before.clone()
        yield after
        if self.owner is None:
            self._snapshot_owner = lambda: None
            learned = not initializes or (self.master is not None and self.master.learned)
            self.replace(torch.where(after == before, known, after), learned)
        elif not torch.equal(after, before):
            self._write_owned(before, after, relative)

    def snapshot(self) -> Fp8Storage:
        """Return a copy that `restore` accepts."""
        earlier = self.copy_to(self.data.device)
        if self.owner is not None:
            earlier._snapshot_owner = weakref.ref(self.owner)
        return earlier

    def restore(self, earlier: Fp8Storage) -> bool:
        """Roll back to `earlier`, master included. Return False unless it is a snapshot of this weight."""
        ours, theirs = self.master, earlier.master
        same_owner = self.owner is not None and earlier._snapshot_owner() is self.owner
        if ours is None or theirs is None or not same_owner:
            return False
        self.wait()
        ours.write(theirs.read())
        self._overwrite(earlier._tensors())
        return True

    def _write_owned(self, before: torch.Tensor, after: torch.Tensor, relative: bool) -> None:
        """Apply a write to an owned weight, keeping the master's low bits wherever they still apply."""
        old_scale = self.scale.clone()
        if self.master is None:
            self.cast_from(after)
            return
        storable = self.master.nearest(after)
        self.cast_from(storable)
        master, scales = self.master.read(), map(self.element_scales, (old_scale, self.scale))
        old, new, storable, codes, old_scale, scale = (
            tensor.view(-1)[self.master.span] for tensor in (before, after, storable, self.data, *scales)
        )
        # Elements that a mask or a clamp left unchanged keep their masters. If most elements changed,
        # as in a load, the others are equal only by chance, and their masters are replaced too.
        replaced = not relative and int(((after != before) & (after != 0)).sum()) * 2 > after.numel()
        may_keep = (new != 0) | ((old == 0) & (scale == old_scale))
        if not relative:
            may_keep &= (new == old) & (not replaced)
        result, fmt = storable.float(), self.recipe.weight
        # The codes are final, because all ranks must agree on them. Keep only masters that round to them.
        for candidate in (master, master + (new.float() - old.float())):
            fits = reference.encode(candidate / scale, fmt) == codes
            result = torch.where(may_keep & fits, candidate, result)
        if self.master.scales is not None:
            result = round_within(result, storable, lambda x: reference.encode(x / scale, fmt) == codes)
        self.master.write(result)

        self._replacements += replaced
        if replaced and self._replacements == _OVERWRITES_BEFORE_WARNING:
            warnings.warn(
                "An FP8 weight keeps being overwritten, and each time its master loses the updates that are "
                "too small for FP8. To scale or shift it, use in-place arithmetic such as mul_() or add_().",
                stacklevel=1,
            )


def _cast(kernels: Kernels, values: torch.Tensor, recipe: Recipe, cached: bool) -> _Tensors:
    fmt, block = recipe.weight, recipe.weight_block
    requantized = cached and block == MX_BLOCK  # from the dequantized weight, as after an all-gather
    data, scale, transposed, transposed_scale = kernels.quantize(
        values, fmt, data=True, transposed=cached and not requantized, block=block
    )
    assert data is not None and scale is not None
    if not requantized:
        return data, scale, transposed, None
    rounded = kernels.dequantize(data, scale, fmt, torch.float32, block)
    _, _, transposed, transposed_scale = kernels.quantize(
        rounded, fmt, data=False, transposed=True, block=block
    )
    return data, scale, transposed, transposed_scale
