"""A plain parameter's place in its bucket, and what happens when the program points it somewhere else.

The parameter gets a storage of its own over that part of the bucket. So `torch.save` and safetensors see a
separate tensor of its size, and the storage's use count tells whether the program holds an alias.

After `param.data = values`, torch's rules hold. Earlier aliases keep the earlier values. `values` itself is
trained: each step copies it into the bucket, and the gather copies it back. Once nothing else refers to it,
the parameter moves back into the bucket.
"""

import warnings
import weakref
from collections.abc import Callable

import torch

from fp8_distopt.errors import UsageError
from fp8_distopt.optim.buffers.param_table import ParamInfo
from fp8_distopt.runtime import devices, torch_private
from fp8_distopt.runtime.tensors import has_values, is_same_view

_slots: weakref.WeakValueDictionary[int, "ParamSlot"] = weakref.WeakValueDictionary()  # by id of the storage


class ParamSlot:
    """`view` is the parameter's part of the bucket. MPS and XLA cannot give it a separate storage."""

    def __init__(self, info: ParamInfo, view: torch.Tensor) -> None:
        self.info, self.view = info, view
        self._is_separate = devices.has_pointers(view.device) and has_values(view) and view.numel() > 0
        self._address = view.data_ptr() if self._is_separate else 0
        self._storage: Callable[[], torch.UntypedStorage | None] = _nothing
        self._own_uses = 0
        self._outside: torch.Tensor | None = None  # from a step until its gather has completed

    def move_in(self) -> None:
        """Point the parameter at the bucket, which must have its values already."""
        param, view = self.info.param, self.view
        if not self._is_separate:
            param.data = view
            return
        start = int(view.storage_offset()) * view.itemsize
        storage = view.untyped_storage()[start : start + view.nbytes]
        param.data = view.new_empty(0).set_(storage, 0, view.shape, view.stride())
        self._storage, self._own_uses = weakref.ref(storage), torch_private.storage_use_count(storage)
        _slots[id(storage)] = self

    def is_in_place(self) -> bool:
        param = self.info.param
        if not self._is_separate:
            return is_same_view(param, self.view)
        return param.data_ptr() == self._address and param.stride() == self.info.strides

    def has_aliases(self) -> bool:
        storage = self._storage()
        return storage is not None and torch_private.storage_use_count(storage) > self._own_uses

    def vacate(self) -> None:
        """Give the earlier aliases their own memory, before the bucket is overwritten."""
        param = self.info.param
        if not self._is_separate:  # it may be a view of another parameter's place
            param.data = param.data.clone()
            return
        memory = param.untyped_storage()
        other = _slots.get(id(memory))
        if other and other is not self and other._storage() is memory is other.info.param.untyped_storage():
            raise shared_memory_error(self.info.name, other.info.name)
        storage, self._storage = self._storage(), _nothing
        if storage is None or storage.data_ptr() != self._address:  # share_memory_() has moved it
            return
        if torch_private.CAN_MOVE_STORAGES:
            torch_private.move_storage(storage)
            return
        heirs = [s.info.param for s in list(_slots.values()) if s.info.param.untyped_storage() is storage]
        for heir in heirs:  # as when two parameters have swapped their values
            heir.data = heir.data.clone()
        if not heirs:
            warnings.warn(
                f"'{self.info.name}' was given new .data while an alias of its earlier values is still kept. "
                "This version of torch cannot keep the two apart, so the alias now follows the parameter. "
                "Keep a clone() instead, or upgrade torch.",
                stacklevel=1,
            )

    def take_values(self) -> None:
        """Copy the parameter into the bucket. Move it there too, unless its memory has other users."""
        param = self.info.param
        self.view.copy_(param)
        storage, geometry = param.untyped_storage(), (param.storage_offset(), param.shape, param.stride())
        in_bucket = not self._is_separate or storage.data_ptr() == self._address or param.is_inference()
        is_shared, alive = param.is_cpu and storage.is_shared(), weakref.ref(storage)
        if not is_shared:
            del storage
            self.move_in()
        if not in_bucket and 0 not in geometry[2] and (kept := alive()) is not None:
            self._outside = self.view.new_empty(0).set_(kept, *geometry)
            param.data, self._storage = self._outside, _nothing

    def give_values(self) -> None:
        """Copy the gathered values to a parameter that lives outside the bucket."""
        if self._outside is not None:
            self._outside.copy_(self.view)
            self._outside = None


def _nothing() -> None:
    """Stands for a weak reference that has died."""


def shared_memory_error(name: str, other: str) -> UsageError:
    return UsageError(
        f"The .data of '{name}' was set to that of '{other}', so two parameters would train the same memory. "
        "Assign a clone(). To tie them, put one Parameter in both places before building the optimizer."
    )
