"""The redirections under which megatron-core, which assumes CUDA, runs on the CPU and gloo."""

from __future__ import annotations

import functools
import logging
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from megatron.core.tensor_parallel import layers
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.transformer.moe import moe_utils, token_dispatcher

from fp8_distopt.runtime import devices, torch_private

_CPU = torch.device("cpu")
_FACTORIES = ("arange", "empty", "empty_like", "full", "ones", "tensor", "zeros", "zeros_like")


class _Stream:
    """A stream or an event of a device whose work is done by the time a call returns."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def record_event(self, event: Any = None) -> _Stream:
        return self

    def synchronize(self, *args: Any) -> None:
        pass

    record = wait = wait_event = wait_stream = synchronize


def run_on_cpu() -> ExitStack:
    """Sends Megatron's CUDA calls to the CPU. Does nothing on a machine with a GPU.

    It patches `torch` for the whole process, and turns `torch.compile` off. Call it before making Megatron's
    groups. The model needs `use_cpu_initialization=True`. As a `with` block it undoes itself at the end.
    """
    undo = ExitStack()
    if devices.device_count("cuda") or torch.Tensor.cuda is _stay:
        return undo
    # `with torch.device(...)` knows the factories by identity, and remembers them on its first use.
    torch_private.device_factories()
    for owner, replacements in _redirections().items():
        for name, replacement in replacements.items():
            undo.enter_context(patch.object(owner, name, replacement))
    _stand_in_for_fused_accumulation(undo)
    _keep_gloo_from_spinning(undo)
    if not hasattr(moe_utils, "te_general_gemm"):  # 0.16's router needs the name without Transformer Engine
        undo.enter_context(patch.object(moe_utils, "te_general_gemm", None, create=True))
    # Megatron's fusions are compiled, which on the CPU would need a C++ compiler and take minutes.
    undo.enter_context(torch.compiler.set_stance("force_eager"))
    logger = logging.getLogger(megatron_random.__name__)
    logger.addFilter(_is_not_about_the_cpu_generator)
    undo.callback(logger.removeFilter, _is_not_about_the_cpu_generator)
    return undo


def _redirections() -> dict[Any, dict[str, Any]]:
    stream = _Stream()
    return {
        torch: {name: _making_on_cpu(getattr(torch, name)) for name in _FACTORIES},
        torch.Tensor: {"cuda": _stay, "type": _type_as_megatron_expects},
        torch.cuda: {
            "current_device": lambda: _CPU,
            "set_device": lambda device: None,
            "synchronize": lambda device=None: None,
            "Stream": _Stream,
            "Event": _Stream,
            "current_stream": lambda device=None: stream,
            "default_stream": lambda device=None: stream,
            "stream": lambda stream: nullcontext(),
            # The RNG tracker then forks the CPU's generator, so dropout differs between ranks as it should.
            "manual_seed": torch.default_generator.manual_seed,
            "get_rng_state": _rng_state,
            "set_rng_state": _set_rng_state,
        },
        megatron_random: {"_get_cuda_rng_state": _rng_state, "_set_cuda_rng_state": _set_rng_state},
        token_dispatcher: {"maybe_move_tensor_to_cpu": _as_if_moved},
    }


def _keep_gloo_from_spinning(undo: ExitStack) -> None:
    """Each of Megatron's many groups has a thread that spins on a lock whose holder it has preempted.

    Under Linux's batch policy, which new threads inherit, a thread that wakes preempts nobody.
    """
    with suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))


def _stand_in_for_fused_accumulation(undo: ExitStack) -> None:
    """`gradient_accumulation_fusion` calls a CUDA extension of Apex."""
    extension = ModuleType("fused_weight_gradient_mlp_cuda")
    vars(extension).update(wgrad_gemm_accum_fp32=_add_product, wgrad_gemm_accum_fp16=_add_product)
    undo.enter_context(patch.object(layers, extension.__name__, extension, create=True))
    undo.enter_context(patch.object(layers, "_grad_accum_fusion_available", True))
    sys.modules[extension.__name__] = extension
    undo.callback(sys.modules.pop, extension.__name__)


@torch.no_grad()
def _add_product(inputs: torch.Tensor, grad_output: torch.Tensor, main_grad: torch.Tensor) -> None:
    main_grad.add_(grad_output.flatten(0, -2).t().float() @ inputs.flatten(0, -2).float())


def _making_on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = _CPU
        return factory(*args, **kwargs)

    return make


def _stay(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return tensor


def _type_as_megatron_expects(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Megatron's own optimizers sort parameters by names such as `torch.cuda.FloatTensor`."""
    result = torch_private.unpatched_type(tensor, *args, **kwargs)
    caller = sys._getframe(1).f_globals.get("__name__", "")
    if isinstance(result, str) and caller.startswith("megatron.core.optimizer"):
        return result.replace("torch.", "torch.cuda.")
    return result


def _as_if_moved(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    """The all-to-all dispatcher makes its split sizes an array only when it takes them off a GPU."""
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def _rng_state(*args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.get_rng_state()


def _set_rng_state(state: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    torch.set_rng_state(state)


def _is_not_about_the_cpu_generator(record: logging.LogRecord) -> bool:
    return "CPU RNG state changed" not in record.getMessage()
