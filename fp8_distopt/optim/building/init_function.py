"""Runs the user's init function once, on tensors that stand for the parameters.

The calls, and so the random numbers, are those of `model.apply(init_fn)` on the whole model.
"""

from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import nn

from fp8_distopt.comm.mesh import Mesh
from fp8_distopt.errors import ConfigError
from fp8_distopt.optim.building.pending import Read, ReadPlace
from fp8_distopt.optim.building.slots import ModelTensor, blank_like, standing_in
from fp8_distopt.optim.building.staging import Staged, Staging
from fp8_distopt.optim.sharded.param import ShardedParam


class _StandIn:
    """It has the parameter's global shape and nominal dtype, whether that is a DTensor or in FP8."""

    def __init__(self, item: ModelTensor, tensor: ShardedParam, is_loaded: bool) -> None:
        self.item, self._elements = item, tensor.elements
        self.tensor = nn.Parameter(tensor, item.tensor.requires_grad)
        for name, value in vars(item.tensor).items():  # init functions read marks such as `_no_reinit`
            if name != "fp8":
                vars(self.tensor).setdefault(name, value)
        vars(self.tensor)["_is_hf_initialized"] = is_loaded  # transformers then draws nothing for it

    def take_assigned(self) -> None:
        """Copy in what the function has assigned to `.data`, or to the module's attribute."""
        if (elements := vars(self.tensor)["elements"]) is not self._elements:
            vars(self.tensor)["elements"] = self._elements
            self._copy(ShardedParam(elements, self.tensor, self.tensor.device))
        for slot in self.item.slots:
            if (assigned := slot.get()) is not self.tensor:
                slot.set(self.tensor)
                self._copy(assigned)
                self.tensor.requires_grad_(self.tensor.requires_grad and assigned.requires_grad)

    def _copy(self, values: torch.Tensor | None) -> None:
        is_tie = isinstance(values, ShardedParam) and values.elements.place not in (
            None,
            self._elements.place,
        )
        if values is None or is_tie or values.shape != self.tensor.shape or values.is_meta:
            raise ConfigError(
                f"init_fn has replaced '{self.item.name}' with something other than values of its shape. "
                "Tie, resize and remove parameters before building the optimizer."
            )
        self.tensor.copy_(values)


def run_init_function(
    init_fn: Callable[[nn.Module], object],
    modules: Sequence[nn.Module],
    unset: Collection[ModelTensor],
    loaded: Mapping[ModelTensor, Read],
    mesh: Mesh,
    device: torch.device,
) -> dict[ModelTensor, Staged]:
    """Collective. Call it on each module, and return the values of the `unset` parameters.

    It can read the `loaded` ones, but not change them.
    """
    staging, staged, stand_ins = Staging(mesh, device), {}, []
    for number, item in enumerate(unset):
        staged[item] = Staged(staging, number, blank_like(item.tensor))
        stand_ins.append(_StandIn(item, staged[item].tensor(), False))
    for item, read in loaded.items():
        stand_ins.append(_StandIn(item, ReadPlace(read, blank_like(item.tensor), device).tensor(), True))
    held_by: dict[nn.Module, list[_StandIn]] = {}
    for stand_in in stand_ins:
        for slot in stand_in.item.slots:
            held_by.setdefault(slot.module, []).append(stand_in)

    with standing_in((each.item, each.tensor) for each in stand_ins), staging.running():
        for module in modules:
            init_fn(module)
            for stand_in in (each for inner in module.modules() for each in held_by.get(inner, ())):
                stand_in.take_assigned()
        for stand_in in stand_ins:  # it may also have assigned outside its module
            stand_in.take_assigned()
    for item, stand_in in zip(unset, stand_ins, strict=False):  # as for a table of sinusoids
        item.tensor.requires_grad_(stand_in.tensor.requires_grad)
    return staged
