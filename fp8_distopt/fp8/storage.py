"""The bytes, scale, transpose cache and master of one FP8 weight."""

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
from fp8_distopt.fp8.matmul import Destination, multiplies_natively
from fp8_distopt.kernels import reference, select_kernels
from fp8_distopt.kernels.interface import Kernels
from fp8_distopt.recipes import MX_BLOCK, DelayedScaling, Recipe
from fp8_distopt.runtime import devices
from fp8_distopt.runtime.torch_private import version_counter

_SUSPICIOUS_REPLACEMENTS = 5

# A layer's tensors under delayed scaling.
WEIGHT_SLOT, ACTIVATION_SLOT, GRADIENT_SLOT = range(3)
DELAYED_SLOTS = 3


_Tensors = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor | None]


class OptimizerLink(Protocol):
    """What a weight asks of the optimizer that holds it."""

    kernels: Kernels

    def wait(self) -> None:
        """Ends the gather of this weight, if one is in flight."""

    def gradient_target(self) -> Destination | None:
        """Where this backward may write the weight's gradient. None if it may not."""


@dataclass(eq=False)
class Fp8Storage:
    """Shared by a weight and all its views. `data` is always the cast of the master.

    The master outlives an optimizer, so that the next one loses no precision.
    """

    data: torch.Tensor  # uint8 [rows, columns]
    scale: torch.Tensor  # 0-d FP32, or one for each block
    transposed: torch.Tensor | None  # uint8 [columns, rows]
    transposed_scale: torch.Tensor | None  # only MXFP8's transpose has scales of its own
    recipe: Recipe
    master: MasterPiece | None = None
    delayed_scales: torch.Tensor | None = None  # FP32 [DELAYED_SLOTS], which the optimizer sets
    delayed_amaxes: torch.Tensor | None = None  # int32 [DELAYED_SLOTS], which the optimizer reads
    link: OptimizerLink | None = None

    def __post_init__(self) -> None:
        devices.require_supported_mode(self.data.device)
        self.native_matmul = multiplies_natively(self.data.device, self.recipe.input_block)
        if self.delayed_scales is None:
            self.forget_delayed_scales()
        self.aliases: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._exports: list[tuple[weakref.ref[torch.UntypedStorage], torch.Tensor, int]] = []
        self._replacements = 0
        self._copied_under: Callable[[], OptimizerLink | None] = lambda: None

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Unpickling asks anew what the device can do, since it may be another device."""
        return Fp8Storage, (*self._tensors(), self.recipe, self.master)

    @classmethod
    def quantize(cls, values: torch.Tensor, recipe: Recipe, transpose_cache: bool) -> Fp8Storage:
        values = values.detach().contiguous()
        tensors = _cast(select_kernels("auto", values.device), values, recipe, transpose_cache)
        return cls(*tensors, recipe, MasterPiece(values.view(-1)))

    def forget_delayed_scales(self) -> None:
        """With no optimizer to keep them up, each tensor's own amax serves."""
        if isinstance(self.recipe, DelayedScaling):
            self.delayed_scales = self.scale.new_zeros(DELAYED_SLOTS)
            self.delayed_amaxes = self.scale.new_zeros(DELAYED_SLOTS, dtype=torch.int32)

    def release(self) -> None:
        """The optimizer has let go."""
        self.link = None
        self.forget_delayed_scales()

    @property
    def kernels(self) -> Kernels:
        return self.link.kernels if self.link else select_kernels("auto", self.data.device)

    def wait(self) -> None:
        if self.link is not None:
            self.link.wait()
        if self._exports:
            self._check_exports()

    def dequantize(self, dtype: torch.dtype) -> torch.Tensor:
        self.wait()
        return self.kernels.dequantize(
            self.data, self.scale, self.recipe.weight, dtype, self.recipe.weight_block
        )

    def element_scales(self, scale: torch.Tensor) -> torch.Tensor:
        """Flat, from scales shaped like this weight's."""
        return reference.spread(scale, self.recipe.weight_block, self.data.shape).reshape(-1)

    def whole_values(self) -> torch.Tensor:
        """The best values that every rank knows: the master unless it is sharded."""
        if self.master is None or self.master.sharded:
            return self.dequantize(torch.float32)
        return self.master.read().view(self.data.shape)

    def copy_to(self, device: torch.device) -> Fp8Storage:
        """An independent copy that no optimizer holds."""
        self.wait()
        copies = cast(_Tensors, [t if t is None else t.to(device, copy=True) for t in self._tensors()])
        return Fp8Storage(*copies, self.recipe, self.master and self.master.copy_to(device))

    def cast_from(self, values: torch.Tensor) -> None:
        """Sets the bytes, the scale and the cache in place."""
        self._overwrite(_cast(self.kernels, values, self.recipe, self.transposed is not None))

    def replace(self, values: torch.Tensor, learned: bool = False) -> None:
        """Makes contiguous `values` the master of a weight that no optimizer holds."""
        self.cast_from(values)
        self.master = MasterPiece(values.view(-1), learned=learned)

    def _tensors(self) -> _Tensors:
        return self.data, self.scale, self.transposed, self.transposed_scale

    def _overwrite(self, sources: _Tensors) -> None:
        for target, source in zip(self._tensors(), sources, strict=True):
            if target is not None and source is not None:
                target.copy_(source)

    def export(self, dtype: torch.dtype) -> torch.Tensor:
        """A dense copy for a state dict, where a write would reach any other kind of weight."""
        values = self.dequantize(dtype)
        if type(values) is torch.Tensor and not values.is_inference():
            witness = values.detach()  # shares the version counter, and after the next line no memory
            witness.data = values.new_empty(0)
            self._exports.append((weakref.ref(values.untyped_storage()), witness, version_counter(values)))
        return values

    def _check_exports(self) -> None:
        if any(version_counter(witness) != version for _, witness, version in self._exports):
            self._exports.clear()
            raise UsageError(
                "An FP8 weight's entry in state_dict() was changed in place, but it is a copy, so the weight "
                "did not change. Follow the change with load_state_dict(), or make it on a clone. For an "
                "average of the weights, start from convert_from_fp8(copy.deepcopy(model))."
            )
        self._exports = [export for export in self._exports if export[0]() is not None]

    @contextmanager
    def editing(
        self, dtype: torch.dtype, relative: bool = False, loads: bool = False
    ) -> Iterator[torch.Tensor]:
        """Dense values to change in place. The changes reach the bytes and the master.

        A `relative` change, such as a decay, moves the master by the same amount instead of replacing it.
        One that `loads` only puts values in, as an initialization does.
        """
        if not relative:
            self._exports.clear()  # this may be the load that follows a change to a state dict
        # With no optimizer the master itself is edited, so that small changes add up.
        known = self.whole_values() if self.link is None else self.dequantize(dtype)
        before = known.to(dtype)
        after = before.clone()
        yield after
        if self.link is None:
            self._copied_under = lambda: None
            learned = not loads or (self.master is not None and self.master.learned)
            self.replace(torch.where(after == before, known, after), learned)
        elif not torch.equal(after, before):
            self._adopt(before, after, relative)

    def set_aside(self) -> Fp8Storage:
        """A copy that `restore` takes back."""
        earlier = self.copy_to(self.data.device)
        if self.link is not None:
            earlier._copied_under = weakref.ref(self.link)
        return earlier

    def restore(self, earlier: Fp8Storage) -> bool:
        """Goes back to a copy of itself, master included. False if `earlier` is no such copy."""
        ours, theirs = self.master, earlier.master
        if ours is None or theirs is None or self.link is None or earlier._copied_under() is not self.link:
            return False
        self.wait()
        ours.write(theirs.read())
        self._overwrite(earlier._tensors())
        return True

    def _adopt(self, before: torch.Tensor, after: torch.Tensor, relative: bool) -> None:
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
        # Elements that a mask or a clamp left alone keep the low bits of their masters. Where most
        # got new values, as in a load, the rest are equal by chance and keep nothing.
        replaced = not relative and int(((after != before) & (after != 0)).sum()) * 2 > after.numel()
        may_keep = (new != 0) | ((old == 0) & (scale == old_scale))
        if not relative:
            may_keep &= (new == old) & (not replaced)
        result, fmt = storable.float(), self.recipe.weight
        # The bytes are settled, since every rank must get the same. A master has to round to them.
        for candidate in (master, master + (new.float() - old.float())):
            fits = reference.encode(candidate / scale, fmt) == codes
            result = torch.where(may_keep & fits, candidate, result)
        if self.master.scales is not None:
            result = round_within(result, storable, lambda x: reference.encode(x / scale, fmt) == codes)
        self.master.write(result)

        self._replacements += replaced
        if replaced and self._replacements == _SUSPICIOUS_REPLACEMENTS:
            warnings.warn(
                "An FP8 weight keeps being overwritten, and each time its master loses the updates that are "
                "too small for FP8. To scale or shift it, use in-place arithmetic such as mul_() or add_().",
                stacklevel=1,
            )


def _cast(kernels: Kernels, values: torch.Tensor, recipe: Recipe, cached: bool) -> _Tensors:
    fmt, block = recipe.weight, recipe.weight_block
    requantized = cached and block == MX_BLOCK  # from the weight's own values, as after a gather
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
