"""Writes to an FP8 weight. None is collective, and none lets FP8's rounding feed into the next.

A write changes two things. The *values* are a whole FP32 matrix that is the same on every rank. They start
from the dequantized codes, reads see them, and the codes are cast from them. The *masters* are this rank's
slice, which holds bits that the values lack, and which the next step continues from. A master that no
optimizer has held is whole and the same everywhere, so the values start from it and the two are one.

When a chain of edits returns to where it began, the weight gets its earlier state back bit for bit.
"""

from __future__ import annotations

import warnings
from dataclasses import replace
from enum import Enum, auto

import torch

from fp8_distopt.fp8.edit import Edit, EditKind
from fp8_distopt.fp8.master import MasterPiece
from fp8_distopt.fp8.saved_edits import resume_edit
from fp8_distopt.fp8.storage import Fp8Storage
from fp8_distopt.fp8.undo import undone_by_writing, undone_up_to_rounding
from fp8_distopt.runtime import devices
from fp8_distopt.runtime.tensors import has_values, writing_like

CHANGE = EditKind.CHANGE

_REPLACEMENTS_BEFORE_WARNING = 5
# Written values that mostly lie this close to the codes, in steps of the FP8 format, were computed from them.
# Of unrounded values about a third do.
_NEAR, _MOSTLY = 1 / 8, 0.6
_ORIGINS = 3  # the first two and the latest
_LONG_CHAIN = 16  # writes, after which an average lets go of its origins
_UNRELATED = 0.9  # independent values differ from a weight by its own norm or more


class Effect(Enum):
    """How an operator's new values depend on the old ones."""

    ELEMENTWISE = auto()  # each on its own old value, so the operator can run on the masters as well
    SHIFT = auto()  # in some other way, so the masters move by what the values moved
    OVERWRITE = auto()
    FILL = auto()  # an overwrite with constants or random numbers


class Write:
    """One operator's write. Change `values`, and `masters` if there are any, in place. Then `finish()`.

    Args:
        dtype: The weight's nominal dtype. Only an `ELEMENTWISE` operator runs in FP32 instead.
    """

    def __init__(self, fp8: Fp8Storage, dtype: torch.dtype, effect: Effect) -> None:
        self._fp8, self._dtype, self._effect = fp8, dtype, effect
        self._overwrites = effect in (Effect.OVERWRITE, Effect.FILL)
        self._decides = has_values(fp8.data) and not devices.is_capturing(fp8.data.device)
        self.masters: torch.Tensor | None = None
        with writing_like(fp8.data):
            self._start = fp8.start_values()
            self.before = self._start.to(torch.float32 if effect is Effect.ELEMENTWISE else dtype)
            if self._overwrites and fp8.hides_master:  # compare with what the program could have read
                self.before = fp8.read(dtype)
            self.values = self.before.clone()
            if effect is Effect.ELEMENTWISE and fp8.master is not None and fp8.hides_master:
                self.masters = self._start.clone()
                self.masters.view(-1)[fp8.master.span] = _exact_masters(fp8)

    def finish(self, whole: bool) -> None:
        """Update the codes and the master. `whole` tells whether the operator was given all elements."""
        fp8 = self._fp8
        with writing_like(fp8.data):
            if self._decides and self._overwrites and resume_edit(fp8, self.values):
                return
            if self._decides and self._changes_nothing():
                return
            values = self._new_values()
            origin, distance = self._origin_reached(values)
            if origin is None:
                self._apply(values, whole and self._overwrites, distance)
            else:
                fp8.copy_from(origin)
                fp8.replacements = 0
            if fp8.dense_aliases is not None:
                fp8.dense_aliases.push(fp8)

    def _changes_nothing(self) -> bool:
        fp8 = self._fp8
        if torch.equal(self.values, self.before):
            return self.masters is None  # which a clamp or a tiny addition may change all the same
        is_fresh = self._overwrites and fp8.master is not None and fp8.edit is None
        if fp8.master and is_fresh and torch.equal(self.values, fp8.read(self._dtype)):
            fp8.master = replace(fp8.master, hidden=True)  # later edits must continue from what was written
            return True
        return False

    def _new_values(self) -> torch.Tensor:
        if self._effect is Effect.ELEMENTWISE:
            return self.values
        after, before = self.values.float(), self.before.float()
        unrounded = self._start.to(self._dtype) == self.before  # not where a matmul has rounded since
        return torch.where((after == before) & unrounded, self._start, after)

    def _origin_reached(self, values: torch.Tensor) -> tuple[Fp8Storage | None, float]:
        """Return the earlier state that this write returns to, if any, and its distance from the last one."""
        edit = self._fp8.edit
        if not self._decides or edit is None or not edit.origins:
            return None, 0.0
        if self._overwrites and (origin := undone_by_writing(edit, self.values)) is not None:
            return origin, 0.0
        return undone_up_to_rounding(self._fp8, self._start, values, self._dtype, self._overwrites)

    def _apply(self, values: torch.Tensor, whole: bool, distance: float) -> None:
        fp8, master = self._fp8, self._fp8.master
        kind = self._kind(values, whole)
        values = self.values.float() if whole and kind is not CHANGE else values
        edit = self._with_origins(Edit(values, kind, distance=distance), values, whole)
        if master is not None and fp8.hides_master and (fp8.in_training or not whole or kind is CHANGE):
            masters = self._new_masters(master.span, whole)
            if fp8.in_training:
                master.write(masters)
                edit = replace(edit, masters=None if master.scales is None else masters)
            else:  # the origin may share the earlier tensor
                fp8.master = replace(master, values=masters, scales=None, learned=True)
        elif master is not None or kind is not CHANGE:
            learned = kind is CHANGE or (master is not None and master.learned)
            fp8.master = MasterPiece(values.view(-1), learned=learned)
        fp8.cast_from(values if fp8.master is None else fp8.master.nearest(values))
        fp8.edit = replace(edit, was_written=self._overwrites, step=fp8.step_count)

    def _with_origins(self, edit: Edit, values: torch.Tensor, whole: bool) -> Edit:
        """Give a new record the earlier one's origins, and perhaps the weight as it is before this write."""
        fp8, earlier = self._fp8, self._fp8.edit
        if not self._decides or (edit.kind is EditKind.DRAW and not fp8.in_training):
            return edit
        if earlier is not None:
            # What is merged into a base that has just been loaded must be undone to that load.
            follows_load = edit.kind is CHANGE and earlier.kind is not CHANGE and not fp8.in_training
            edit = replace(edit, length=0 if follows_load else earlier.length + 1)
            if edit.length > _LONG_CHAIN and fp8.master is not None and not fp8.in_training:
                return edit
            if not whole and not follows_load:
                return replace(edit, origins=earlier.origins)
            earlier = replace(earlier, origins=earlier.origins[: _ORIGINS - 1])
        master = fp8.master.copy_to(fp8.data.device) if fp8.master and fp8.in_training else fp8.master
        origin = Fp8Storage(fp8.data.clone(), fp8.scale.clone(), None, None, fp8.recipe, master, earlier)
        origins = (*(earlier.origins if earlier else ()), origin)
        return replace(edit, origins=origins, distance=float((values - self._start).abs().max()))

    def _kind(self, values: torch.Tensor, whole: bool) -> EditKind:
        fp8, earlier = self._fp8, self._fp8.edit
        if not whole:
            is_drawing = earlier is not None and earlier.kind is EditKind.DRAW and not earlier.rounded
            return EditKind.DRAW if is_drawing else CHANGE
        if self._effect is Effect.FILL:
            return EditKind.DRAW
        if not self._decides or not (values - self._start).norm() < _UNRELATED * self._start.norm():
            return EditKind.LOAD
        # An average may be updated through its state dict. But a base may also be loaded with its fine-tune.
        is_average = not fp8.in_training and fp8.master is not None and fp8.master.learned
        return CHANGE if not fp8.is_loading or is_average or self._is_derived()[0] else EditKind.LOAD

    def _is_derived(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return whether the written values were computed from the earlier ones, and which lie near them."""
        after, before = self.values.float().view(-1), self.before.float().view(-1)
        step = torch.finfo(self._fp8.recipe.weight.dtype).eps
        near = (after != before) & ((after - before).abs() <= before.abs() * (_NEAR * step))
        derived = near.sum() > _MOSTLY * ((after != before) & (after != 0)).sum()
        return derived & (self._effect is Effect.OVERWRITE), near

    def _new_masters(self, span: slice, whole: bool) -> torch.Tensor:
        if self.masters is not None:
            return self.masters.view(-1)[span].clone()
        fp8, masters = self._fp8, _exact_masters(self._fp8)
        after, before = self.values.float().view(-1), self.before.float().view(-1)
        new, change = after[span], (after - before)[span]
        if not self._overwrites:  # an element that has shrunk must not be swamped by its old low bits
            half_step = new.abs() * (torch.finfo(fp8.recipe.weight.dtype).eps / 2)
            moved = (masters + change).clamp(new - half_step, new + half_step)
            return torch.where(change == 0, masters, torch.where(change.isfinite(), moved, new))

        # Every rank must decide alike, so the decisions look at the whole matrix.
        (derived, near), changed, is_zero = self._is_derived(), after != before, after == 0
        # If most of a whole weight is new, as after a load, the rest is equal only by chance.
        replaced = ((changed & ~is_zero).sum() * 2 > len(after)) & ~derived & whole
        # Unchanged elements keep their masters, as under a mask or a clamp. Pruning clears tiny ones too.
        keeps = ~changed & ~replaced & ~(is_zero & (changed & is_zero).any())
        shifts = (keeps | (near & derived))[span] & (new != masters)
        if self._decides and replaced:
            _count_replacement(fp8)
        return torch.where(shifts, masters + change, new)


def overwrite(fp8: Fp8Storage, values: torch.Tensor, dtype: torch.dtype) -> None:
    """Write a whole matrix, as `copy_` does. Call `fp8.wait()` first."""
    write = Write(fp8, dtype, Effect.OVERWRITE)
    write.values.copy_(values.detach())
    write.finish(whole=True)


def drop_loaded_values(fp8: Fp8Storage) -> None:
    """Let reads see the codes again after a load, as they do after conversion. The master has the values."""
    if fp8.edit is not None and fp8.edit.kind is not CHANGE:
        if fp8.in_training:
            fp8.end_chain()
        else:
            fp8.edit = None


def _exact_masters(fp8: Fp8Storage) -> torch.Tensor:
    assert fp8.master is not None
    return fp8.master.read() if fp8.edit is None or fp8.edit.masters is None else fp8.edit.masters


def _count_replacement(fp8: Fp8Storage) -> None:
    fp8.replacements += 1
    if fp8.replacements == _REPLACEMENTS_BEFORE_WARNING:
        warnings.warn(
            "An FP8 weight keeps being overwritten, and each time its master loses the updates that are "
            "too small for FP8. To scale or shift it, use in-place arithmetic such as mul_() or add_().",
            stacklevel=1,
        )
