"""Plain tensors that stand for an FP8 weight: its `state_dict()` entry, its raw memory, an assigned `.data`.

They cannot share memory with the codes, so writes to them are found afterwards and passed on to the weight.
An alias is *current* while it shows what the weight shows. Once the weight has changed without it, it is
*stale*: it keeps its values, and a write to it is an error, since it could only be lost.

A write through `.data` or a pointer changes no version counter, so it is found by comparing the values. Every
read and step compares, but only the first matmul, so that a kept state dict does not slow down each forward.
That matmul also lets go of the tensor, which then lives only as long as the program keeps it.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass

import torch

from fp8_distopt.errors import UsageError
from fp8_distopt.fp8.storage import Fp8Storage
from fp8_distopt.fp8.writes import overwrite
from fp8_distopt.runtime import devices
from fp8_distopt.runtime.tensors import has_values, same_bits, writing_like
from fp8_distopt.runtime.torch_private import no_dispatch_modes, no_func_transforms, version_counter


@dataclass(eq=False)
class _Alias:
    kept: torch.Tensor | None  # until the first matmul
    memory: weakref.ref[torch.UntypedStorage]
    geometry: tuple[int, torch.Size, tuple[int, ...]]
    watcher: torch.Tensor  # has the alias's version counter and dtype, but no memory
    version: int
    follows: bool  # the weight's edits are written to it
    generation: object  # the weight's, when the two last agreed

    @classmethod
    def of(cls, tensor: torch.Tensor, fp8: Fp8Storage, follows: bool) -> _Alias:
        watcher = tensor.detach()
        watcher.data = tensor.new_empty(0)
        geometry = int(tensor.storage_offset()), tensor.shape, tensor.stride()
        memory = weakref.ref(tensor.untyped_storage())
        return cls(
            tensor.detach(), memory, geometry, watcher, version_counter(tensor), follows, fp8.generation
        )

    def tensor(self) -> torch.Tensor | None:
        if self.kept is not None or (memory := self.memory()) is None:
            return self.kept
        return self.watcher.new_empty(0).set_(memory, *self.geometry)

    def was_written(self) -> bool:
        return version_counter(self.watcher) != self.version


class _Aliases:
    def __init__(self) -> None:
        self.current: list[_Alias] = []
        self.stale: list[_Alias] = []
        self._source: _Alias | None = None  # the one whose write is being passed on

    def pull(self, fp8: Fp8Storage, for_matmul: bool) -> None:
        if self._source is not None or devices.is_capturing(fp8.data.device):
            return
        if fp8.is_loading:  # the load that should follow a change to a stale entry
            self.stale = [alias for alias in self.stale if not alias.was_written()]
        with no_dispatch_modes(), no_func_transforms(), writing_like(fp8.data):
            for alias in list(self.current):
                if alias.generation != fp8.generation:
                    self.make_stale(alias)
                elif not for_matmul or alias.kept is not None or alias.was_written():
                    self._pull_one(fp8, alias)
        if for_matmul:
            self.require_no_lost_write()
            for alias in self.current if devices.has_pointers(fp8.data.device) else ():
                alias.kept = None
        for aliases in (self.current, self.stale):
            aliases[:] = [alias for alias in aliases if alias.memory() is not None or alias.was_written()]
        if not self.current and not self.stale:
            fp8.dense_aliases = None

    def push(self, fp8: Fp8Storage) -> None:
        for alias in list(self.current):
            if alias is self._source:
                alias.generation = fp8.generation
            elif alias.follows and (tensor := alias.tensor()) is not None:
                tensor.data.copy_(fp8.read(tensor.dtype))
                alias.generation = fp8.generation
            else:
                self.make_stale(alias)

    def require_no_lost_write(self) -> None:
        if any(alias.was_written() for alias in self.stale):
            self.stale = [alias for alias in self.stale if not alias.was_written()]
            raise UsageError(
                "An FP8 weight's state_dict() entry, or a tensor that was assigned to its .data, was changed "
                "in place. But it is a copy from before the weight last changed, so the weight did not "
                "follow. Call load_state_dict() after the change, or make the change on a clone."
            )

    def _pull_one(self, fp8: Fp8Storage, alias: _Alias) -> None:
        if (tensor := alias.tensor()) is None:
            return self.make_stale(alias)  # if it was written before it was freed, that is reported
        alias.version = version_counter(alias.watcher)
        if not same_bits(tensor, fp8.read(tensor.dtype)):
            self._source = alias
            try:
                overwrite(fp8, tensor, tensor.dtype)
            finally:
                self._source = None

    def make_stale(self, alias: _Alias) -> None:
        if alias in self.current:
            self.current.remove(alias)
            self.stale.append(alias)
            alias.kept = None


def dense_alias(fp8: Fp8Storage, dtype: torch.dtype) -> torch.Tensor:
    """Return a contiguous plain tensor with the weight's values. It stays valid until the next matmul."""
    fp8.wait()
    with writing_like(None):  # an inference tensor has no version counter
        for alias in _aliases_of(fp8).current:
            tensor = alias.kept
            if tensor is not None and tensor.dtype == dtype and not alias.follows:
                return tensor.detach()
        values = fp8.read(dtype)
        if has_values(values):
            _aliases_of(fp8).current.append(_Alias.of(values, fp8, follows=False))
        return values


def link(fp8: Fp8Storage, assigned: torch.Tensor) -> None:
    """Make a tensor that has the weight's values follow its edits, and the weight follow the tensor's."""
    if has_values(assigned) and not assigned.is_inference() and 0 not in assigned.stride():
        with writing_like(None):
            _aliases_of(fp8).current.append(alias := _Alias.of(assigned, fp8, follows=True))
            if not same_bits(assigned, fp8.read(assigned.dtype)):  # it undid an edit, up to rounding
                _aliases_of(fp8).make_stale(alias)


def _aliases_of(fp8: Fp8Storage) -> _Aliases:
    if not isinstance(fp8.dense_aliases, _Aliases):
        fp8.dense_aliases = _Aliases()
    return fp8.dense_aliases
