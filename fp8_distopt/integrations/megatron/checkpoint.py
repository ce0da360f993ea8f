"""The state in Megatron's fully reshardable layout: FP32, keyed and cut like the model's own tensors."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor

from fp8_distopt.errors import ConfigError, UsageError
from fp8_distopt.integrations.megatron.attributes import is_expert
from fp8_distopt.integrations.megatron.histories import loaded_histories, sharded_histories
from fp8_distopt.integrations.megatron.linear import templates_by_parameter
from fp8_distopt.optim.chain import ChainedOptimizer
from fp8_distopt.optim.rules.adamw import AdamW
from fp8_distopt.optim.state.group_settings import loadable_settings

LAYOUT = "fully_reshardable"
_LAYOUT_KEY = "distrib_optim_sharding_type"
_STATE_KEYS = {"param": "master", "exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"}
_GROUP_IDENTITY = ("wd_mult", "lr_mult", "is_expert_parallel", "is_decoupled_lr")

Group = dict[str, Any]


@dataclasses.dataclass
class _Section:
    """One numbered entry of the state dict: what one of Megatron's chained optimizers would hold."""

    groups: list[Group]
    params: dict[str, torch.Tensor]


@dataclasses.dataclass
class Checkpointer:
    """Writes and reads the state dicts of a `MegatronOptimizer`."""

    chain: ChainedOptimizer
    chunks: Sequence[Any]
    config: Any
    grad_scaler: Any

    def settings(self, groups: Sequence[Group]) -> dict[str, Any]:
        # Transformer Engine's and Apex's Adam read "bias_correction" from a loaded group.
        shared = {"step": self.chain.steps, "bias_correction": True}
        saved = [{key: value for key, value in group.items() if key != "params"} | shared for group in groups]
        scaler = {"grad_scaler": self.grad_scaler.state_dict()} if self.grad_scaler else {}
        return {"optimizer": {"param_groups": saved}, **scaler}

    def sharded_state_dict(
        self, model_state: Any, is_loading: bool, metadata: dict[str, Any] | None
    ) -> dict[Any, Any]:
        metadata = {} if metadata is None else metadata
        if is_loading:
            _require_our_layout(metadata.get(_LAYOUT_KEY, LAYOUT))
        else:
            metadata[_LAYOUT_KEY] = LAYOUT  # the training loops save this dict, and load by it
        only_first_keeps = not is_loading and metadata.get("distrib_optim_fully_reshardable_mem_efficient")
        templates = templates_by_parameter(model_state)
        sections, result = self._sections(), {}
        for number, section in enumerate(sections):
            prefixed = len(sections) > 1 and not metadata.get("chained_optim_avoid_prefix")
            prefix = f"chained_{number}." if prefixed else ""
            tensors = {}
            for name, param in section.params.items():
                if (template := templates.get(id(param))) is None:
                    raise UsageError(
                        f"'{name}' is not in the model's sharded state dict. Pass the sharded_state_dict() "
                        "of every chunk, made just now."
                    )
                state = {} if is_loading else self.chain.full_state(param)
                if only_first_keeps and self.chain.data_parallel_rank(param) > 0:
                    continue
                tensors[name] = {
                    key: _fp32_sharded_like(template, f"{prefix}optimizer.state.{key}", state.get(state_key))
                    for key, state_key in _STATE_KEYS.items()
                }
            result[number] = self.settings(section.groups)
            result[number] |= {"param_state": tensors, "param_state_sharding_type": LAYOUT}
        params = {name: param for section in sections for name, param in section.params.items()}
        result[0] |= sharded_histories(self.chain, self.chunks[0], params, is_loading, metadata)
        return result if len(result) > 1 else result[0]

    def load_state_dict(self, state_dict: Any) -> None:
        # A checkpoint may have other sections than this job, and a load merges the two.
        sections = state_dict if isinstance(state_dict, list) else [state_dict, *_numbered(state_dict)]
        groups: list[Group] = []
        tensors: dict[str, Any] = {}
        histories: dict[str, Any] = {}
        scaler = None
        for section in sections:
            _require_our_layout(section.get("param_state_sharding_type", LAYOUT))
            if "state" in section.get("optimizer", {}):
                raise ConfigError(
                    "This is the state of Megatron's plain optimizer. Save with --use-distributed-optimizer "
                    "and --dist-ckpt-optim-fully-reshardable, or start afresh with --no-load-optim."
                )
            known = {_identity(group) for group in groups}
            saved_groups = section.get("optimizer", {}).get("param_groups", ())
            groups += [group for group in saved_groups if _identity(group) not in known]
            tensors |= section.get("param_state") or {}
            histories |= loaded_histories(self.chunks[0], section)
            scaler = section.get("grad_scaler", scaler)
        loaded = [loadable_settings(AdamW(), group) for group in _matching(self.chain.param_groups, groups)]
        step = max(int(group.get("step") or 0) for group in groups)
        if step != self.chain.steps and not any("param_state" in section for section in sections):
            raise ConfigError(
                f"This state is of step {step}, but has no moments, as state_dict() holds none. "
                "Save and load sharded_state_dict()."
            )

        names = {id(param): name for section in self._sections() for name, param in section.params.items()}
        if tensors and (missing := [name for name in names.values() if name not in tensors]):
            raise ConfigError(f"The state has nothing for '{missing[0]}'. Load it into sharded_state_dict().")

        def values_of(param: torch.Tensor) -> dict[str, torch.Tensor]:
            name = names[id(param)]
            own = {_STATE_KEYS[key]: value for key, value in tensors.get(name, {}).items()}
            return own | histories.get(name, {})

        self.chain.load(values_of, step)
        for group, saved in zip(self.chain.param_groups, loaded, strict=True):
            group.update({k: v for k, v in saved.items() if k not in ("step", "bias_correction")})
        if self.grad_scaler and scaler:
            self.grad_scaler.load_state_dict(scaler)

    def load_masters(self, state_dict: Mapping[str, Any]) -> None:
        """Set the masters from a model's state dict, or from one that holds one for each chunk."""
        masters = {}
        for number, chunk in enumerate(self.chunks):
            keys = (f"model{number}", f"model_{number}", "model")
            saved = next((state_dict[key] for key in keys if key in state_dict), state_dict)
            saved = {_unwrapped(name): value for name, value in saved.items()}
            for name, param in _trainable(chunk):
                if name not in saved:
                    raise ConfigError(
                        f"The state dict has no '{name}'. Pass the one that the model has loaded."
                    )
                masters[id(param)] = saved[name]
        self.chain.load(lambda param: {"master": masters[id(param)]}, step=None)

    def _sections(self) -> list[_Section]:
        dense, expert = (
            [group for group in self.chain.param_groups if group["is_expert_parallel"] == flag]
            for flag in (False, True)
        )
        first_is_apart = self.config.overlap_param_gather_with_optimizer_step
        sections = [_Section(dense, {}) for _ in range(1 + first_is_apart)]
        sections += [_Section(expert, {})] if expert else []
        for number, chunk in enumerate(self.chunks):
            for name, param in _trainable(chunk):
                section = sections[-1] if is_expert(param) else sections[first_is_apart and number > 0]
                section.params[f"{number}.{name}"] = param
        return sections


def _trainable(chunk: Any) -> Iterator[tuple[str, torch.Tensor]]:
    return ((_unwrapped(name), param) for name, param in chunk.named_parameters() if param.requires_grad)


def _unwrapped(name: str) -> str:
    while name.startswith("module."):
        name = name.removeprefix("module.")
    return name


def _fp32_sharded_like(template: Any, prefix: str, values: torch.Tensor | None) -> Any:
    """Lay out `values` like `template`. For a load it holds zeros, which stay in any vocabulary padding."""
    shape = template.data.shape
    data = torch.zeros(shape, dtype=torch.float32, device="cpu") if values is None else values.float().cpu()
    dtype = {"dtype": data.dtype} if isinstance(template, ShardedTensor) else {}
    return dataclasses.replace(template, key=f"{prefix}.{template.key}", data=data.reshape(shape), **dtype)


def _numbered(state_dict: Mapping[Any, Any]) -> list[Any]:
    return [state_dict[key] for key in sorted(key for key in state_dict if isinstance(key, int))]


def _identity(group: Group) -> tuple[Any, ...]:
    """NeMo saves some of these keys with a prefix."""
    return tuple(group.get(key, group.get(f"pre_{key}")) for key in _GROUP_IDENTITY)


def _matching(ours: Sequence[Group], saved: Sequence[Group]) -> list[Group]:
    """Groups that differ only in their learning rates come in the same order on both sides."""
    candidates = defaultdict(list)
    for group in saved:
        candidates[_identity(group)].append(group)
    identities = [_identity(group) for group in ours]
    for identity in identities:
        if len(candidates[identity]) != identities.count(identity):
            raise ConfigError(
                f"The checkpoint has {len(candidates[identity])} parameter group(s) with "
                f"{dict(zip(_GROUP_IDENTITY, identity, strict=True))}, and this optimizer has "
                f"{identities.count(identity)}. Keep the weight decay, decoupled_lr and expert settings of "
                "the saved run, or start afresh with --no-load-optim."
            )
    return [candidates[identity].pop(0) for identity in identities]


def _require_our_layout(layout: str) -> None:
    if layout != LAYOUT:
        raise ConfigError(
            f"The optimizer's state was saved as {layout!r}, and only {LAYOUT!r} can be loaded. Save it once "
            "more with Megatron's optimizer and --dist-ckpt-optim-fully-reshardable, or start afresh with "
            "--no-load-optim."
        )
