"""A model's parameters and buffers, each with all the places that hold it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from fp8_distopt.runtime.dtensors import local_tensor
from fp8_distopt.runtime.torch_private import own_buffers, parameter_dict


class Slot(NamedTuple):
    """An attribute of a module. `name` is its path from the model."""

    name: str
    module: nn.Module
    attribute: str

    def get(self) -> torch.Tensor:
        return getattr(self.module, self.attribute)

    def set(self, tensor: torch.Tensor) -> None:
        """Set a parameter past `setattr`, which `init_empty_weights` intercepts."""
        if self.attribute in parameter_dict(self.module):
            parameter_dict(self.module)[self.attribute] = tensor
        else:
            setattr(self.module, self.attribute, tensor)


@dataclass(eq=False)
class ModelTensor:
    """A tied one has several slots. `is_saved` is False for a buffer that is not persistent."""

    tensor: torch.Tensor
    is_param: bool
    is_saved: bool
    was_meta: bool
    slots: list[Slot] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.slots[0].name


def list_tensors(model: nn.Module) -> list[ModelTensor]:
    found: dict[int, ModelTensor] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        params = [(name, param, True) for name, param in parameter_dict(module).items()]
        for attribute, tensor, is_saved in (*params, *own_buffers(module)):
            if tensor is not None and not nn.parameter.is_lazy(tensor):
                new = ModelTensor(tensor, attribute in parameter_dict(module), is_saved, is_on_meta(tensor))
                slot = Slot(f"{prefix}.{attribute}".lstrip("."), module, attribute)
                found.setdefault(id(tensor), new).slots.append(slot)
    return list(found.values())


def is_on_meta(tensor: torch.Tensor) -> bool:
    return local_tensor(tensor).is_meta


def blank_like(tensor: torch.Tensor) -> torch.Tensor:
    """Return a dense, plain meta tensor with the dtype, the global shape and the memory order of `tensor`."""
    return torch.empty_like(
        torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    )


@contextmanager
def standing_in(pairs: Iterable[tuple[ModelTensor, torch.Tensor]]) -> Iterator[None]:
    """Let the modules hold other tensors in place of these, during the block."""
    earlier = []
    for item, stand_in in pairs:
        for slot in item.slots:
            earlier.append((slot, item.tensor))
            slot.set(stand_in)
    try:
        yield
    finally:
        for slot, tensor in earlier:
            slot.set(tensor)
