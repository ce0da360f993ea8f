"""Every use of a private PyTorch API, under a name that says what it does.

A new release of torch may move any of these. `tests/runtime/test_torch_private.py` has a test for each, and
fails if another module uses one directly. The private calls of torch_xla are in `xla.py`.
"""

import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import _subclasses, nn
from torch.autograd import Variable, forward_ad, profiler
from torch.distributed.algorithms.join import Join
from torch.utils import _device, _python_dispatch, _pytree, checkpoint

# Autograd's state during a backward pass.
current_autograd_node = torch._C._current_autograd_node
current_backward_id = torch._C._current_graph_task_id
will_execute_node = torch._C._will_engine_execute_node
call_after_backward = Variable._execution_engine.queue_callback

# torch.func, and the older vmap behind `is_grads_batched`.
in_func_transform = torch._C._are_functorch_transforms_active
no_func_transforms = torch._C._DisableFuncTorch
is_batched_grad = torch._C._functorch.is_legacy_batchedtensor
untracked_view = torch.ops.aten._unsafe_view.default  # autograd does not keep its base alive

# Tensor subclasses, the dispatcher and the compiler.
disable_dynamo = torch._disable_dynamo  # unlike torch.compiler.disable, it does not import Dynamo
current_dispatch_mode = _python_dispatch._get_current_dispatch_mode
no_dispatch_modes = _python_dispatch._disable_current_modes
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only
rebuild_tensor = torch._utils._rebuild_tensor_v2  # what a pickled tensor calls
device_factories = _device._device_constructors  # those that `with torch.device(...)` affects; cached
unpatched_type = torch._C.TensorBase.type
disabled_torch_function = torch._C._disabled_torch_function_impl
no_subclass_functions = torch._C.DisableTorchFunctionSubclass
is_functional_tensor = torch._is_functional_tensor
FakeTensor = _subclasses.FakeTensor
DependsOnValues = _subclasses.fake_tensor.DataDependentOutputException  # Dynamo breaks its graph there

default_store = dist.distributed_c10d._get_default_store

cpu_has_bf16_units = torch.cpu._is_avx512_bf16_supported  # every CPU with AMX has these too
scaled_mm = torch._scaled_mm
foreach_copy_ = torch._foreach_copy_
foreach_norm = torch._foreach_norm
foreach_zero_ = torch._foreach_zero_
foreach_maximum_ = torch._foreach_maximum_
TO_COPY_OP = torch.ops.aten._to_copy.default
SIGN_FLIPPING_VIEWS = (torch.ops.aten._conj.default, torch.ops.aten._neg_view.default)
AMP_UNSCALE_OP = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default

OptimizerHook = Literal[
    "step_post", "state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post"
]

# A dispatch key that no tensor has otherwise, and that ranks below the one for `__torch_dispatch__`.
WRAPPER_KEY = "CustomRNGKeyId"
_WRAPPER_KEYS = torch._C.DispatchKeySet(torch._C._dispatch_key_parse(WRAPPER_KEY))
CAN_CALL_BACK_FROM_GRAPHS = torch.__version__ >= "2.11"
CAN_MOVE_STORAGES = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def make_wrapper_tensor(cls: type, shape: Sequence[int], **fields: Any) -> Any:
    """Make a tensor of a subclass, without memory. It has `WRAPPER_KEY`, and refuses to give a pointer."""
    tensor: Any = torch.Tensor._make_wrapper_subclass(
        cls, shape, storage_size=0, _extra_dispatch_keys=_WRAPPER_KEYS, **fields
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def move_storage(storage: torch.UntypedStorage) -> None:
    """Give a storage, and so every tensor on it, a private copy of its memory. Needs `CAN_MOVE_STORAGES`."""
    storage._swap_data_ptr_(earlier := storage.clone())  # type: ignore[attr-defined]
    vars(storage)["earlier_memory"] = earlier  # a NumPy array may still point there


def storage_use_count(storage: torch.UntypedStorage) -> int:
    """Return a count that grows by one with each tensor on the storage."""
    return torch._C._storage_Use_Count(storage._cdata)


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def is_compiling() -> bool:
    """Like `torch.compiler.is_compiling`, which in torch 2.9 is false while Dynamo inspects a tensor."""
    return torch.compiler.is_compiling() or torch._guards.CompileContext.try_get() is not None


def is_exporting() -> bool:
    """Like `torch.compiler.is_exporting`, which torch 2.11's Dynamo takes to be true in every trace."""
    return torch.compiler._is_exporting_flag


def keep_in_order(operator: Any) -> None:
    """Declare that a custom operator has side effects, so that no call is dropped, merged or reordered."""
    if CAN_CALL_BACK_FROM_GRAPHS:
        operator.register_effect(torch._library.effects.EffectType.ORDERED)


def in_dual_level() -> bool:
    return forward_ad._current_level >= 0


def is_recording_operators() -> bool:
    """Return whether `make_fx` or selective checkpointing is running. Both miss a write to raw memory."""
    if not torch._C._len_torch_dispatch_stack():
        return False
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None:
        return True
    kinds = checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode
    return any(isinstance(mode, kinds) for mode in _python_dispatch._get_current_dispatch_mode_stack())


def jagged_like(values: torch.Tensor, like: Any) -> torch.Tensor:
    """Wrap `values` with the ragged structure of `like`, including the lengths that attention has cached."""
    return torch.nested.nested_tensor_from_jagged(
        values,
        like.offsets(),
        like.lengths(),
        like._ragged_idx,
        like._maybe_min_seqlen,
        like._maybe_max_seqlen,
    )


def dtensor_local(dtensor: Any) -> torch.Tensor:
    return dtensor._local_tensor


def set_dtensor_local(dtensor: Any, local: torch.Tensor) -> None:
    dtensor._local_tensor = local


def fully_sharded_modules() -> list[nn.Module]:
    """Return the modules that `fully_shard` has been applied to."""
    states = sys.modules.get("torch.distributed._composable_state")
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return [
        module for module in list(states._module_state_mapping if states else ()) if isinstance(module, kind)
    ]


def is_flattened_by_fsdp(param: torch.Tensor) -> bool:
    """Whether this is one of FSDP1's flat parameters, or a view of one."""
    return getattr(param, "_is_flat_param", False) or getattr(param, "_fsdp_flattened", False)


def storage_id(storage: torch.UntypedStorage) -> int:
    """Return an id of the storage that is valid on devices without data pointers too."""
    return storage._cdata


def tensor_id(tensor: torch.Tensor) -> int:
    """Return an id that `swap_tensors` exchanges, and that assigning to `.data` leaves alone."""
    return tensor._cdata


def version_counter(tensor: torch.Tensor) -> int:
    """Return the count of in-place writes to the tensor and its views."""
    return tensor._version


def mutated_arguments(op: Any) -> list[tuple[int, str]]:
    """Return the position and name of each argument that an operator's schema declares as written."""
    return [(position, arg.name) for position, arg in enumerate(op._schema.arguments) if arg.is_write]


def functionalization_enabled() -> AbstractContextManager[Any]:
    """Turn functionalization back on inside a `__torch_dispatch__`, where torch has turned it off."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Functionalize, False)


def unwrap_functional(tensor: torch.Tensor) -> torch.Tensor:
    """Return the up-to-date value inside a functional tensor. Any other tensor is returned as it is."""
    if not is_functional_tensor(tensor):
        return tensor
    torch._sync(tensor)
    return torch._from_functional_tensor(tensor)


def grad_hook_dicts(tensor: torch.Tensor) -> tuple[Any, Any]:
    """Return the dicts of gradient and post-accumulate hooks. Each is None before its first hook."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def set_grad_hook_dicts(tensor: torch.Tensor, dicts: tuple[Any, Any]) -> None:
    for name, hooks in zip(("_backward_hooks", "_post_accumulate_grad_hooks"), dicts, strict=True):
        if hooks is not None:
            setattr(tensor, name, hooks)


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether this is one of torch's tensors of zeros that have no storage."""
    return tensor._is_zerotensor()


def count_grad_hooks(tensor: torch.Tensor) -> int:
    return len(tensor._backward_hooks or ())


def parameter_dict(module: nn.Module) -> dict[str, Any]:
    """Return the dict of a module's own parameters. For TorchScript it is a dict-like object."""
    return module._parameters


def child_dict(module: nn.Module) -> dict[str, Any]:
    return module._modules


def set_parameter_dict(module: nn.Module, parameters: dict[str, Any]) -> None:
    module._parameters = parameters


def other_attributes(module: nn.Module) -> list[object]:
    """Return a module's attributes, except for its parameters and children. An RNN's list is left out too.

    An RNN looks its parameters up again in each forward, before it uses that list.
    """
    skipped = "_parameters", "_modules", "_flat_weights", "_flat_weight_refs"
    return [value for name, value in vars(module).items() if name not in skipped]


@contextmanager
def swappable_rnn_weights(model: nn.Module) -> Iterator[None]:
    """Take away the recurrent layers' weak references to their weights, for which `swap_tensors` refuses."""
    layers = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
    layers = [layer for layer in layers if layer._flat_weight_refs]  # an outer block restores the others
    for layer in layers:
        layer._flat_weight_refs = []
    try:
        yield
    finally:
        for layer in layers:
            layer._flat_weights = [getattr(layer, name, None) for name in layer._flat_weights_names]
            layer._flat_weight_refs = [None if w is None else weakref.ref(w) for w in layer._flat_weights]


def forward_pre_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """Return the dict of a module's forward pre-hooks. Deleting an entry removes that hook."""
    return module._forward_pre_hooks


def own_buffers(module: nn.Module) -> list[tuple[str, torch.Tensor | None, bool]]:
    """Return the name, value and persistence of each of a module's own buffers, even one that is None."""
    not_persistent = module._non_persistent_buffers_set
    return [(name, tensor, name not in not_persistent) for name, tensor in module._buffers.items()]


def join_config(joinable: Any) -> Any:
    """Return the settings, such as `enable`, that the last `Join` gave a `Joinable`."""
    return joinable._join_config


def joinables_being_set_up() -> list[Any]:
    """Return the joinables of the `Join` whose constructor is running. It tells none of the others."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((f.f_locals["joinables"] for f in frames if f.f_code is Join.__init__.__code__), [])


def awaited_collective(
    thread_id: int, names: Collection[str], group: dist.ProcessGroup | None
) -> tuple[str, weakref.ref[dist.Work]] | None:
    """Return the name and the work of the call that a thread waits in, if it is on `group` or all ranks."""
    frame = sys._current_frames().get(thread_id)
    if frame is None or frame.f_globals is not vars(dist.distributed_c10d):
        return None
    name, values = frame.f_code.co_name, frame.f_locals
    is_waiting = name in names and values.get("work") is not None and not values["async_op"]
    is_ours = any(values.get("group") is each for each in (None, group, dist.group.WORLD))
    return (name, weakref.ref(values["work"])) if is_waiting and is_ours else None


class StageBackward(NamedTuple):
    """A call in which a stage of `torch.distributed.pipelining` runs one micro-batch's backward."""

    key: object  # tells it from the stage's other calls in one `schedule.step`
    module: nn.Module
    is_last: bool  # no later call in this `schedule.step` gives the stage's parameters a gradient
    weight_groups: Any  # for `weights_in`, if this is the weight pass of a split backward; otherwise None
    pipeline_ranks: list[int]  # global ranks
    local_modules: list[nn.Module]  # those of all this rank's stages in the schedule


_STAGE_MODULE = "torch.distributed.pipelining.stage"
_SCHEDULE_MODULE = "torch.distributed.pipelining.schedules"


def running_stage_backward() -> StageBackward | None:
    """Describe the stage's backward that is running, if one is. A stage tells only DDP and FSDP."""
    if _STAGE_MODULE not in sys.modules:
        return None
    tops = [sys._getframe(1)]  # holding its own frame would keep the callers' locals until a collection
    if current_backward_id() != -1:  # on an accelerator, autograd has a thread of its own
        tops += [top for thread, top in sys._current_frames().items() if thread != threading.get_ident()]
    for top in tops:
        if frame := _frame_in(_STAGE_MODULE, ("backward_one_chunk", "backward_weight_one_chunk"), top):
            name, values = frame.f_code.co_name, frame.f_locals
            stage = values["self"]
            is_last = values["last_backward"] and stage.dw_builder is None  # its runner may add more
            groups = values.get("param_groups") if name == "backward_weight_one_chunk" else None
            key = id(stage), name, values["bwd_chunk_id"]
            caller = _frame_in(_SCHEDULE_MODULE, ("_step_microbatches",), frame)
            local = getattr(caller and caller.f_locals["self"], "_stages", [stage])
            modules = [each.submod for each in local]
            ranks = dist.get_process_group_ranks(stage.group or dist.group.WORLD)
            return StageBackward(key, stage.submod, is_last, groups, ranks, modules)
    return None


def weights_in(weight_groups: Any) -> list[torch.Tensor]:
    """Return the parameters that a weight pass will give a gradient."""
    return [accumulator.variable for group in weight_groups for accumulator in group["params"]]


def stage_is_scaling_grads() -> bool:
    """Whether a pipeline stage is dividing its gradients by the number of micro-batches."""
    return _STAGE_MODULE in sys.modules and bool(_frame_in(_STAGE_MODULE, ("scale_grads",), sys._getframe()))


def is_tracing_pipeline() -> bool:
    """Whether `torch.distributed.pipelining.pipeline` is running."""
    return bool(_frame_in("torch.distributed.pipelining._IR", ("pipeline",), sys._getframe()))


def is_in_clip_grad_norm() -> bool:
    """Whether `torch.nn.utils.clip_grad_norm_` is running, and not just one of its two halves."""
    return bool(_frame_in("torch.nn.utils.clip_grad", ("clip_grad_norm_",), sys._getframe()))


def _frame_in(module: str, names: Collection[str], frame: FrameType | None) -> FrameType | None:
    """Return the innermost call of one of a module's functions, starting from `frame`."""
    while frame and not (frame.f_code.co_name in names and frame.f_globals["__name__"] == module):
        frame = frame.f_back
    return frame


def optimizer_hooks(optimizer: torch.optim.Optimizer, kind: OptimizerHook) -> list[Callable[..., Any]]:
    """Return the hooks added by `optimizer.register_<kind>_hook`, in the order in which they run."""
    return list(getattr(optimizer, f"_optimizer_{kind}_hooks").values())


def scaler_state(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Return the scaler's mutable "stage" and "found_inf_per_device" for one optimizer."""
    return scaler._per_optimizer_states[id(optimizer)]


def scaler_scale(scaler: torch.amp.GradScaler) -> torch.Tensor | None:
    """Return the loss scale on the device, or None before the first `scaler.scale()`."""
    return scaler._scale


def group_timeout(group: dist.ProcessGroup) -> timedelta:
    """Return the timeout that a process group, or a bare gloo backend, was created with."""
    backend: Any = group
    if isinstance(group, dist.ProcessGroup):
        if not group._device_types:  # a group written in Python, such as XLA's
            return getattr(group, "timeout", dist.default_pg_timeout)
        backend = group._get_backend(group._device_types[0])
    return getattr(getattr(backend, "options", None), "_timeout", dist.default_pg_timeout)


def gloo_backend(
    store: dist.Store, rank: int, size: int, timeout: timedelta, devices: Sequence[Any], threads: int = 2
) -> Any:
    """Create a bare gloo back end on the given network devices, with `threads` for each one's collectives."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout, options._devices, options._threads = timeout, list(devices), threads * len(devices)
    return gloo(store, rank, size, options)


def unlisted_group(
    ranks: Sequence[int], backend: str, store: dist.Store, name: str, timeout: timedelta, options: Any = None
) -> dist.ProcessGroup:
    """Create a group of these global ranks, in this order, without the job's other ranks.

    It is left out of the count and the list from which torch names groups. So `dist.get_backend` does not
    know it, and `destroy_process_group` does not shut it down.
    """
    c10d: Any = dist.distributed_c10d
    default, world = c10d._get_default_group(), c10d._world
    device, default.bound_device_id = default.bound_device_id, None  # or torch would split all ranks' group
    try:
        arguments = len(ranks), ranks.index(default.rank()), list(ranks), backend, store, name
        group, _ = c10d._new_process_group_helper(
            *arguments, backend_options=options, timeout=timeout, device_id=device, group_desc="fp8_distopt"
        )
    finally:
        default.bound_device_id = device
    world.pg_group_ranks[group] = {rank: place for place, rank in enumerate(ranks)}
    del world.pg_map[group], world.pg_names[group], world.tags_to_pg[world.pg_to_tag.pop(group)]
    world.tags_to_pg[""].remove(group)
    return group


def copy_of_nccl_options(group: dist.ProcessGroup) -> Any:
    """Return new options with a group's stream priority and NCCL settings, or None if it has none."""
    cuda = torch.device("cuda")
    options = getattr(backend_of(group, cuda), "options", None) if cuda in group._device_types else None
    if options is None or not hasattr(options, "config"):
        return None
    fresh = type(options)()  # torch writes the ranks and the name into the object that it is given
    fresh.is_high_priority_stream, fresh.config = options.is_high_priority_stream, options.config
    fresh._timeout = options._timeout
    return fresh


def is_aborting_groups() -> bool:
    """Whether this thread is inside the call by which torch aborts all process groups."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(frame.f_code.co_name == "_abort_process_group" for frame in frames)


def backend_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    """Return the back end, such as a `ProcessGroupNCCL`, that runs a group's collectives on a device."""
    return group._get_backend(device)


def fake_store() -> dist.Store:
    """Register the "fake" backend, whose collectives do nothing, and return a store to initialize it with."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    return FakeStore()


def dcp_save(planner: Any, writer: Any) -> None:
    """Run `torch.distributed.checkpoint.save` on this rank alone, without its warning about that."""
    from torch.distributed.checkpoint.state_dict_saver import _save_state_dict

    _save_state_dict({}, writer, no_dist=True, planner=planner)


class DcpHelperCall(NamedTuple):
    gathers: bool  # it is to return whole tensors
    keeps_result: bool  # if not, it discards this rank's result
    flattens: bool
    loads: bool  # it asks for the current state only to overwrite it


def dcp_helper_call() -> DcpHelperCall | None:
    """Describe the call of `get_optimizer_state_dict` or its relatives that is running, if one is.

    They pass none of their options on to an optimizer, so this reads them from the stack.
    """
    calls = {
        frame.f_code.co_name: frame.f_locals["info"]
        for frame, _ in traceback.walk_stack(sys._getframe())
        if frame.f_code.co_name in ("_get_optim_state_dict", "_load_optim_state_dict")
        and frame.f_globals["__name__"] == "torch.distributed.checkpoint.state_dict"
    }
    if not calls:
        return None
    info, loads = next(iter(calls.values())), "_load_optim_state_dict" in calls
    gathers = info.full_state_dict and not loads
    discards = gathers and info.cpu_offload and dist.is_initialized() and dist.get_rank() != 0
    return DcpHelperCall(gathers, not discards, info.flatten_optimizer_state_dict, loads)


def dcp_records_being_set() -> list[Any]:
    """Return the parameters' entries in the state dict that `set_optimizer_state_dict` is loading."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "_load_optim_state_dict":
            return list(frame.f_locals.get("optim_state_dict", {}).get("state", {}).values())
    return []


def dcp_saved_entries(mapping: object) -> Callable[[str], Any] | None:
    """While `dcp.load` flattens `mapping`, return a function that gives a key's saved metadata."""
    path = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        name = frame.f_code.co_name
        if name == "_traverse_obj" and path is None and frame.f_locals.get("value") is mapping:
            path = ".".join(map(str, frame.f_locals["path"]))
        elif name == "set_up_planner" and path and (metadata := frame.f_locals.get("metadata")) is not None:
            return lambda key: metadata.state_dict_metadata.get(f"{path}.{key}")
    return None


def dcp_helper_is_copying() -> bool:
    """Whether the caller's caller is the function by which torch's helpers offload or gather a state dict."""
    caller = sys._getframe(2)
    return caller.f_code.co_name == "_iterate_state_dict" and any(
        frame.f_code.co_name == "_maybe_full_or_cpu_state_dict" for frame, _ in traceback.walk_stack(caller)
    )


def register_dict_subclass(kind: type[dict[str, Any]]) -> None:
    """Make torch's tree functions look inside such a dict. They rebuild it as a plain one."""
    _pytree.register_pytree_node(
        kind,
        lambda mapping: (list(mapping.values()), list(mapping)),
        lambda values, keys: dict(zip(keys, values, strict=True)),
    )


def has_own_state_loader(module: nn.Module) -> bool:
    """Whether a module's class overrides how `load_state_dict` loads it."""
    return type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
