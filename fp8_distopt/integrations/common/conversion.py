"""Converts a script's AdamW or Muon into a `DistributedAdam` or `DistributedMuon`, in place."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import nn
from torch.optim import Optimizer

from fp8_distopt.errors import ConfigError
from fp8_distopt.optim.adam import DistributedAdam
from fp8_distopt.optim.engine import Stage
from fp8_distopt.optim.muon import DistributedMuon
from fp8_distopt.optim.optimizer import DistributedOptimizer
from fp8_distopt.optim.rules.adamw import AdamW
from fp8_distopt.optim.rules.muon import Muon

# The adapter sets these, and the framework has its own clipping setting.
_RESERVED = ("model", "process_group", "max_grad_norm")


class ConvertedOptimizer(DistributedOptimizer):
    """An optimizer that a framework drives."""

    # A framework then unscales the gradients before its hooks and its clipping, as it does for AdamW. The
    # step still finds an overflow itself, and reports it to the GradScaler.
    _step_supports_amp_scaling = False

    @property
    def has_loss_scale(self) -> bool:
        """Whether `.grad` still holds the loss scale, given that a GradScaler is in use."""
        step = self._engine.step_state
        return step.inverse_loss_scale is None and step.stage is not Stage.CONSUMED

    def before_leaving_join(self) -> None:
        """Call at the end of a `Join` block, which under `shard_params` may then end with a forward pass."""
        self._engine.grad_hooks.join.before_leaving()


class ConvertedAdam(ConvertedOptimizer, DistributedAdam):
    pass


class ConvertedMuon(ConvertedOptimizer, DistributedMuon):
    pass


_CONVERTED: dict[type, type[ConvertedOptimizer]] = {
    DistributedAdam: ConvertedAdam,
    DistributedMuon: ConvertedMuon,
}


def checked_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Check the names in `optimizer_options`. The optimizer checks the values when it is built."""
    if options is None:
        return {}
    if not isinstance(options, Mapping):
        raise ConfigError(
            f"optimizer_options={options!r} is not a dict. Pass one like {{'precision': 'compact'}}."
        )
    keywords = inspect.signature(DistributedMuon).parameters.values()  # DistributedAdam's, and ns_dtype
    known = [key.name for key in keywords if key.kind is key.KEYWORD_ONLY and key.name not in _RESERVED]
    for name in options:
        if name not in known:
            raise ConfigError(
                f"optimizer_options cannot hold {name!r}. Choose from: {', '.join(known)}. "
                "Set the learning rate, the decay and the clipping where you set them for torch's optimizer."
            )
    return dict(options)


def convert_optimizer(
    optimizer: Optimizer, model: nn.Module | None, options: Mapping[str, Any]
) -> ConvertedOptimizer:
    """Collective. Convert the optimizer in place, so that schedulers and other references stay valid."""
    if isinstance(optimizer, ConvertedOptimizer):
        return optimizer
    step = vars(optimizer).get("step")
    if step is not None and not hasattr(step, "_wrapped_by_lr_sched"):
        raise ConfigError("The optimizer's step() has been replaced. Use register_step_post_hook() instead.")
    if isinstance(optimizer, DistributedOptimizer) and type(optimizer) in _CONVERTED:
        if options and options != {"broadcast_buffers": optimizer._broadcast_buffers}:
            raise ConfigError(
                f"The optimizer is a {type(optimizer).__name__} already, so "
                f"optimizer_options={dict(options)} cannot apply. Pass those to its constructor, or build "
                "torch's optimizer instead."
            )
        optimizer.__class__ = _CONVERTED[type(optimizer)]
    elif type(optimizer) is torch.optim.Muon:
        # torch gives Muon to every parameter, also in a group that is added later. So no group becomes two,
        # and a scheduler's lists still have one entry for each.
        groups = [group | {"algorithm": "muon"} for group in optimizer.param_groups]
        settings = {key: optimizer.defaults[key] for key in Muon.hyperparameters}
        _reinitialize(optimizer, ConvertedMuon, groups, model=model, **settings, **options)
        optimizer.defaults["algorithm"] = "muon"
    else:
        groups = _adamw_groups(optimizer)
        settings = {key: optimizer.defaults[key] for key in AdamW.hyperparameters}
        settings |= {key: value for key, value in options.items() if key != "ns_dtype"}
        _reinitialize(optimizer, ConvertedAdam, groups, model=model, **settings)
    if step is not None:
        _track_step_calls(optimizer)
    return cast(ConvertedOptimizer, optimizer)


def _reinitialize(
    optimizer: Optimizer, cls: type[ConvertedOptimizer], groups: list[dict[str, Any]], **keywords: Any
) -> None:
    state = optimizer.state_dict() if optimizer.state else None
    plain_class, old_vars = type(optimizer), vars(optimizer)
    optimizer.__class__, optimizer.__dict__ = cls, {}
    try:
        cls.__init__(cast(ConvertedOptimizer, optimizer), groups, **keywords)
    except BaseException:
        optimizer.__class__, optimizer.__dict__ = plain_class, old_vars
        raise
    if state is not None:
        optimizer.load_state_dict(state)
    replaced = {"step", *vars(optimizer)}
    vars(optimizer).update({k: v for k, v in old_vars.items() if k.endswith("_hooks") or k not in replaced})


def _adamw_groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    cls = type(optimizer)
    if cls not in (torch.optim.AdamW, torch.optim.Adam):  # a subclass may have other arithmetic
        raise ConfigError(
            f"The optimizer is a {cls.__module__}.{cls.__name__}, which this adapter cannot replace. Use "
            "torch.optim.AdamW or Muon, or the framework's own classes in place of this adapter."
        )
    groups = []
    for group in optimizer.param_groups:
        if group["weight_decay"] and not group["decoupled_weight_decay"]:
            raise ConfigError(
                "torch.optim.Adam adds its weight decay to the gradient, which DistributedAdam does not. "
                "Use torch.optim.AdamW, or weight_decay=0."
            )
        dropped = (*AdamW.ignored_options, "decoupled_weight_decay")
        groups.append({key: value for key, value in group.items() if key not in dropped})
    return groups


def _track_step_calls(optimizer: Optimizer) -> None:
    """Wrap `step` with the two attributes by which torch's schedulers check the order of the calls."""
    reference, cls = weakref.ref(optimizer), type(optimizer)

    def step(*args: Any, **kwargs: Any) -> Any:
        vars(reference())["_opt_called"] = True
        return cls.step(cast(Optimizer, reference()), *args, **kwargs)

    vars(step)["_wrapped_by_lr_sched"] = True
    vars(optimizer)["step"] = step
