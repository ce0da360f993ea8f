"""Apex's `DistributedFusedAdam`: its arguments and methods, over this package's engine."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.amp.grad_scaler import OptState
from torch.optim.optimizer import ParamsT

from fp8_distopt.comm.agreement import fail_together
from fp8_distopt.errors import UsageError
from fp8_distopt.integrations.apex import options
from fp8_distopt.integrations.apex import state_dict as format_2
from fp8_distopt.integrations.apex.options import Dtypes, OptionError
from fp8_distopt.layout import MIB
from fp8_distopt.optim.containers import NoState
from fp8_distopt.optim.engine import Engine, Options
from fp8_distopt.optim.grad_sync import Call
from fp8_distopt.optim.hyper import positive_or_none
from fp8_distopt.optim.marks import Section
from fp8_distopt.optim.staged import StagedAdam, inverse_scale

Params = Iterable[torch.Tensor] | torch.Tensor


class _StepOnly(NoState):
    """Of `optimizer.state`, programs written for Apex read the step count."""

    steps: Callable[[], torch.Tensor]

    def __getitem__(self, key: Any) -> int:  # type: ignore[override]
        return int(self.steps().max()) if isinstance(key, str) and key == "step" else self.refuse()


class DistributedFusedAdam(StagedAdam):
    """Takes Apex's arguments; `docs/apex.md` says what becomes of each. Building it is collective.

    `model`, `shard_grads` and `kernels` are `DistributedAdam`'s.
    """

    _custom_amp_unscale_grads = True  # NeMo's and Apex's GradScaler then call `unscale_grads`

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        dtype: torch.dtype = torch.float32,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = "cuda",
        process_group: dist.ProcessGroup | None = None,
        distributed_process_group: dist.ProcessGroup | None = None,
        redundant_process_group: dist.ProcessGroup | None = None,
        average_grad_sync: bool = True,
        overlap_grad_sync: bool = True,
        overlap_param_sync: bool = False,
        bucket_cap_mb: float = 100.0,
        pipeline_size: int = 2,
        contiguous_param_buffer: bool = False,
        contiguous_grad_buffer: bool = False,
        store_params: bool = True,
        store_param_remainders: bool = False,
        with_scaled_states: bool = False,
        nccl_ub: bool = False,
        capturable: bool = False,
        *,
        model: nn.Module | None = None,
        shard_grads: bool = False,
        kernels: str = "auto",
    ) -> None:
        if amsgrad:
            raise OptionError("amsgrad=True is not supported, as in Apex. Remove it.")
        if shard_grads and contiguous_grad_buffer:
            raise OptionError("shard_grads=True keeps no contiguous_grad_buffer. Turn one of the two off.")
        self._dtypes = dtypes = Dtypes(dtype, grad_sync_dtype or dtype, param_sync_dtype or dtype)
        options.check_storage(dtypes, store_params, store_param_remainders, with_scaled_states)
        dtypes.warn_of_fp16(with_scaled_states)
        self.process_group_size = options.size_of(process_group)
        self.distributed_size = self._shard_size(
            process_group, distributed_process_group, redundant_process_group
        )
        self.redundant_size = self.process_group_size // self.distributed_size
        if overlap_param_sync and model is None and self.distributed_size > 1:
            warnings.warn(
                "overlap_param_sync=True needs model=, whose modules then wait for their weights. Without "
                "it the gather ends inside step(), with the same result.",
                stacklevel=2,
            )

        self.adam_w_mode, self.capturable, self.nccl_ub = adam_w_mode, capturable, nccl_ub
        self.dtype, self.grad_sync_dtype, self.param_sync_dtype = vars(dtypes).values()
        self.process_group = process_group or dist.group.WORLD
        self.distributed_process_group = distributed_process_group or self.process_group
        self.redundant_process_group = redundant_process_group
        self.average_grad_sync, self.pipeline_size = average_grad_sync, pipeline_size
        self.overlap_grad_sync, self.overlap_param_sync = overlap_grad_sync, overlap_param_sync
        self.greedy_grad_copy = True
        self.contiguous_param_buffer = contiguous_param_buffer
        self.contiguous_grad_buffer = contiguous_grad_buffer
        self.store_params, self.store_param_remainders = store_params, store_param_remainders
        self.with_scaled_states = with_scaled_states
        self._bias_correction, self._asked_device = bias_correction, device
        self._cap_mb = positive_or_none("bucket_cap_mb", bucket_cap_mb) or 100.0
        self._chosen: dict[int, tuple[str, Dtypes]] = {}  # by id: a bucket's name, and the dtypes
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            model=model,
            process_group=process_group,
            bucket_cap_mb=self._cap_mb,
            shard_grads=shard_grads,
            shard_size=self.distributed_size,
            overlap_grad_sync=overlap_grad_sync,
            overlap_param_sync=overlap_param_sync,
            kernels=kernels,
        )
        self.device, self.distributed_rank = self._engine.device, self._engine.mesh.shards.rank

    def parameters(self) -> Iterator[torch.Tensor]:
        # Listing them must not end a gather, as `group["params"]` would.
        return itertools.chain.from_iterable(group.get("params", ()) for group in self.param_groups)

    def parameter(self, param_group_id: int, param_id: int) -> torch.Tensor:
        return self.param_groups[param_group_id]["params"][param_id]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            if param_group.get("precision", "full") != "full":
                raise OptionError("A group's 'precision' is not supported. Pass dtypes to init_params().")
            param_group.setdefault("bias_correction", self._bias_correction)
        super().add_param_group(param_group)

    def init_params(
        self,
        params: Params | None = None,
        dtype: torch.dtype | None = None,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
    ) -> None:
        """Sets the dtypes and the bucket order of parameters that have none yet. Call it on every rank."""
        self._choose(params, "", dtype, grad_sync_dtype, param_sync_dtype)

    def init_params_bucket(
        self,
        params: Params,
        dtype: torch.dtype | None = None,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
    ) -> None:
        """As `init_params`, and these share their buckets with no others."""
        self._choose(params, f"bucket {len(self._chosen)}", dtype, grad_sync_dtype, param_sync_dtype)

    def init_param_buffer(self) -> None:
        """The parameters are always views of their buckets."""
        self.contiguous_param_buffer = True
        self._fix_layout()

    def zero_grad(self, set_to_none: bool = False) -> None:
        if self.contiguous_grad_buffer:
            self._fix_layout()
        super().zero_grad(set_to_none)

    def grad_buffer_view(self, param: torch.Tensor) -> torch.Tensor:
        if not self.contiguous_grad_buffer:
            raise UsageError("grad_buffer_view() needs contiguous_grad_buffer=True. Pass it when building.")
        return self._view_of(param)

    def grad_sync(self) -> None:
        """Collective. Sums the gradients so far. More may follow."""
        self._finish_sum()

    def param_sync(self) -> None:
        self.wait_for_params()

    def grad_norm(  # type: ignore[override]
        self, parameters: Params | None = None, norm_type: float = 2.0, force: bool = False
    ) -> torch.Tensor:
        """Collective, unless it was asked for since the gradients last changed, or a step has taken it."""
        options.require_two_norm(norm_type)
        return self._norm_of(parameters, force)

    def clip_grad_norm(
        self, max_norm: float, parameters: Params | None = None, norm_type: float = 2.0
    ) -> torch.Tensor:
        """Returns `grad_norm(parameters)`, and clips all gradients by it."""
        options.require_two_norm(norm_type)
        return self._clip(max_norm, parameters)

    def unscale_grads(
        self,
        *args: Any,
        inv_scale: torch.Tensor | None = None,
        grad_scaler: torch.amp.GradScaler | None = None,
    ) -> dict[torch.device, torch.Tensor]:
        """Collective. Takes a factor, first or by name, or a scaler. Returns the overflow flag."""
        if grad_scaler is not None and grad_scaler.is_enabled():
            record = grad_scaler._per_optimizer_states[id(self)]
            if record["stage"] is not OptState.READY:
                raise UsageError("These gradients were unscaled or used already. Call scaler.update() first.")
            flags = self._unscale_now(inverse_scale(grad_scaler))
            record.update(found_inf_per_device=flags, stage=OptState.UNSCALED)
            return flags
        inv_scale = args[0] if inv_scale is None and args else inv_scale
        if inv_scale is None and grad_scaler is None:
            raise OptionError("unscale_grads() got no factor. Pass inv_scale or grad_scaler.")
        return self._unscale_now(torch.as_tensor(1.0 if inv_scale is None else inv_scale))

    @torch._disable_dynamo
    def state_dict(
        self, *, state_dict_format: int | None = None, gather_on_root: bool | None = None
    ) -> dict[str, Any]:
        """Collective. Format 2: all state, on every rank's CPU. As in Apex, it ignores `gather_on_root`."""
        format_2.require_format(format_2.FORMAT if state_dict_format is None else state_dict_format)
        self._fix_layout()
        self._engine.hooks.meet(Call.FULL_STATE_DICT)
        return self._hooked_state_dict(format_2.write)

    def _load(self, state_dict: Mapping[str, Any]) -> None:
        self._fix_layout()
        with fail_together(self._engine.mesh.control):
            whole = format_2.read(self._engine, state_dict)
        super()._load(whole)

    def _shard_size(self, *groups: dist.ProcessGroup | None) -> int:
        return options.shard_size(*groups)

    def _make_engine(
        self, model: nn.Module | None, process_group: dist.ProcessGroup | None, settings: Options
    ) -> Engine:
        self.defaults["bias_correction"] = self._bias_correction
        options.check_device(self._asked_device, next(self.parameters()).device)
        return super()._make_engine(model, process_group, settings)

    def _present_groups(self) -> None:
        engine = self._engine
        for group in self.param_groups if self.capturable else ():
            if not isinstance(group["lr"], torch.Tensor):  # programs write to it between replays
                group["lr"] = torch.full((), group["lr"], dtype=torch.float32, device=engine.device)
        super()._present_groups()
        self.state = state = _StepOnly()  # type: ignore[assignment]
        state.steps = lambda: engine.held.steps

    def _section_of(self, param: torch.Tensor) -> Section:
        name, dtypes = self._chosen.get(id(param), ("", self._dtypes))
        precision = dtypes.precision(not self.store_params, self.with_scaled_states)
        return Section(name, precision=precision, gather_dtype=dtypes.param_sync_dtype)

    def _choose(
        self,
        params: Params | None,
        bucket: str,
        dtype: torch.dtype | None = None,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
    ) -> None:
        """Only takes note, since a model may come layer by layer. The last call lays the buckets out."""
        dtypes = Dtypes(
            dtype or self.dtype,
            grad_sync_dtype or self.grad_sync_dtype,
            param_sync_dtype or self.param_sync_dtype,
        )
        own = self._engine.entry_of
        given = [params] if isinstance(params, torch.Tensor) else params
        # As in Apex, tensors that the optimizer does not hold are ignored.
        keys = own if given is None else map(id, given)
        if not (fresh := [key for key in keys if key in own and key not in self._chosen]):
            return
        if dtypes != self._dtypes:
            dtypes.warn_of_fp16(self.with_scaled_states)
        for key in fresh:
            self._chosen[key] = (bucket, dtypes)
            if given is not None:
                self._precedence.setdefault(key, len(self._precedence))
        self._sections_changed = True
        if len(self._chosen) == len(own):
            self._apply_sections()
            sizes = (b.plan.numel * b.formats.grad.dtype.itemsize for b in self._engine.buckets)
            options.warn_of_low_utilization(sizes, self._cap_mb * MIB)

    def _fix_layout(self) -> None:
        if len(self._chosen) < len(self._engine.entries):
            self._choose(None, "")
        super()._fix_layout()
