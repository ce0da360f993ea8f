"""Hooks on autograd's AccumulateGrad nodes, which take a gradient before it reaches `param.grad`."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from fp8_distopt.errors import UsageError
from fp8_distopt.optim.buffers.param_table import ParamInfo
from fp8_distopt.optim.grads import transformers_tp
from fp8_distopt.runtime import torch_private
from fp8_distopt.runtime.dtensors import is_dtensor, local_values, placed_like

Grads = tuple[torch.Tensor | None]


class AccumulatorHooks:
    """Calls `take(index, grads)` ahead of each parameter's accumulator, which gets what `take` returns.

    Before that it calls `see(index)`. It does so under `torch.autograd.grad` too, which runs no accumulator.
    `see` returns True if a pipeline stage will then add the gradient to `.grad` itself.
    """

    def __init__(
        self, infos: Iterable[ParamInfo], see: Callable[[int], bool], take: Callable[[int, Grads], Grads]
    ) -> None:
        self._see, self._take = see, take
        self._params = {info.index: info.model_param for info in infos}
        self._on_node = torch.compiler.disable(self._take_summed)
        self._on_nodes: dict[int, RemovableHandle] = {}
        hook = torch.compiler.disable(self._hook_accumulator)
        self._on_params = [_register_hook(p, partial(hook, index)) for index, p in self._params.items()]

    def add_unfrozen(self, info: ParamInfo) -> None:
        """Sum the gradients that a stage adds to a DTensor which has no bucket yet, as those of the rest."""
        if is_dtensor(info.model_param) and info.index not in self._params:
            self._params[info.index] = info.model_param
            self._on_params.append(info.model_param.register_hook(partial(self._sum_for_stage, info.index)))

    def remove(self) -> None:
        for handle in (*self._on_params, *self._on_nodes.values()):
            handle.remove()
        for param in self._params.values():
            transformers_tp.restore_hooks(param)
        del self._on_node  # a cycle, which would keep the buckets alive

    def _hook_accumulator(self, index: int, grad: torch.Tensor | None) -> torch.Tensor | None:
        # Tensor hooks also fire for torch.autograd.grad(), but the accumulator's own hooks do not. Hook it
        # in each backward: a node that we kept would stay tied to its stream, and break a graph capture.
        accumulator = _running_node()
        if (earlier := self._on_nodes.get(index)) is not None:
            earlier.remove()  # an autograd graph that is still alive shares its accumulator with this one
        self._on_nodes[index] = accumulator.register_prehook(partial(self._on_node, index))
        return self._sum_for_stage(index, grad)

    def _sum_for_stage(self, index: int, grad: torch.Tensor | None) -> torch.Tensor | None:
        if not self._see(index) or grad is None:
            return None
        # The stage adds a layer's gradients in the order of a set, which differs between the tensor ranks.
        # Summing a Partial one only then would pair one rank's weight with another's bias.
        param = self._params[index]
        summed = placed_like(local_values(grad, param), param)
        return transformers_tp.sum_over_tensor_ranks(param, summed)

    def _take_summed(self, index: int, grads: Grads) -> Grads:
        return self._take(index, (transformers_tp.sum_over_tensor_ranks(self._params[index], grads[0]),))


def has_user_hook(param: torch.Tensor) -> bool:
    return torch_private.count_grad_hooks(param) != 1


def accumulator_will_run(param: torch.Tensor, or_is_returned: bool = False) -> bool:
    nodes = [node for node, _ in _running_node().next_functions]
    if is_dtensor(param) and not or_is_returned:  # look through `to_local`, if it leaves nothing to sum
        same = [node for node in nodes if getattr(node, "grad_placements", ()) in (None, param.placements)]
        nodes = [leaf for node in same for leaf, _ in node.next_functions]
    for node in nodes:
        if node is not None and getattr(node, "variable", None) is param:
            try:
                return torch_private.will_execute_node(node)
            except RuntimeError:  # torch.autograd.grad() wants this gradient returned
                return or_is_returned
    return False


def _register_hook(param: torch.Tensor, hook: Callable[..., Any]) -> RemovableHandle:
    """torch refuses to add a hook to a frozen parameter, but keeps one that it has."""
    was_trainable = param.requires_grad
    handle = param.requires_grad_().register_hook(hook)
    # swap_tensors leaves the dicts with the Python object, where autograd no longer looks for them.
    torch_private.set_grad_hook_dicts(param, torch_private.grad_hook_dicts(param))
    param.requires_grad_(was_trainable)
    return handle


def _running_node() -> Any:
    if (node := torch_private.current_autograd_node()) is None:
        raise UsageError(
            "This optimizer does not support compiled autograd, which skips the hooks that move gradients "
            "into its buckets. Turn compiled_autograd off. torch.compile(model) still compiles the backward."
        )
    return node
