"""A behavioural test of each private torch API that the package uses, and a scan for uses elsewhere."""

import ast
import contextlib
import gc
import threading
import time
import warnings
import weakref
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.pipelining import pipeline as trace_pipeline
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from fp8_distopt.runtime import torch_private
from tests.optim.parallel.pipelines import Pipeline, whole_model

aten = torch.ops.aten
SOURCE = Path(torch_private.__file__)
PACKAGE = SOURCE.parents[1]


class RecordOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops.append(func)
        return func(*args, **(kwargs or {}))


def test_the_running_node_and_backward_pass_are_visible_from_a_hook():
    x, seen = torch.ones(1, requires_grad=True), []
    y = x * 2
    y.register_hook(
        lambda _: seen.append((torch_private.current_autograd_node(), torch_private.current_backward_id()))
    )
    for _ in range(2):
        y.backward(retain_graph=True)
    (first_node, first_id), (second_node, second_id) = seen
    assert first_node is second_node is y.grad_fn and 0 <= first_id != second_id
    assert torch_private.current_autograd_node() is None and torch_private.current_backward_id() == -1


def test_will_execute_node_follows_the_inputs_of_backward():
    a, b, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    y = a * b
    nodes = [node for node, _ in y.grad_fn.next_functions]
    y.register_hook(lambda _: seen.extend(map(torch_private.will_execute_node, nodes)))
    y.backward(inputs=[a], retain_graph=True)
    assert seen == [True, False]
    with pytest.raises(RuntimeError, match="leaf"):  # fp8/linear.py relies on this error
        torch.autograd.grad(y, a)


def test_a_callback_runs_after_the_gradients_are_accumulated():
    x, seen = torch.ones(1, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda _: torch_private.call_after_backward(lambda: seen.append(x.grad.item())))
    y.backward()
    assert seen == [2]


def test_func_transforms_are_visible_and_can_be_suspended():
    plain, seen = torch.ones(2), []

    def look(x):
        with torch_private.no_func_transforms():
            seen.append(plain.view(2).numpy().sum())
        seen.append(torch_private.in_func_transform())
        return x.sum()

    torch.func.grad(look)(torch.ones(2))
    assert seen == [2, True] and not torch_private.in_func_transform()


def test_a_dual_level_and_a_batch_of_gradients_are_visible():
    with torch.autograd.forward_ad.dual_level():
        assert torch_private.in_dual_level()
    assert not torch_private.in_dual_level()
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda grad: seen.append(torch_private.is_batched_grad(grad)))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True, retain_graph=True)
    torch.autograd.grad(y, x, torch.ones(2))
    assert seen == [True, False]


def test_tracing_and_selective_checkpointing_are_told_from_other_dispatch_modes():
    for context in torch.utils.checkpoint.create_selective_checkpoint_contexts([]):
        with context, RecordOps():
            assert torch_private.is_recording_operators()
    with RecordOps():
        assert not torch_private.is_recording_operators()
    assert make_fx(lambda x: x + torch_private.is_recording_operators())(torch.zeros(1))(torch.zeros(1)) == 1


def test_code_that_dynamo_runs_for_itself_counts_as_compiling():
    seen = []
    look = torch.compiler.assume_constant_result(lambda: seen.append(torch_private.is_compiling()) or 1)
    torch.compile(lambda x: x + look(), backend="eager", fullgraph=True)(torch.ones(1))
    assert seen == [True] and not torch_private.is_compiling()


def test_an_untracked_view_has_a_gradient_but_no_base():
    x = torch.ones(2, requires_grad=True)
    view = torch_private.untracked_view(x, x.shape)
    assert view._base is None and torch.autograd.grad(view.sum(), x)[0].tolist() == [1, 1]


def test_jagged_like_keeps_the_ragged_dimension_and_the_cached_lengths():
    x = torch.nested.nested_tensor([torch.ones(2, 3, 4), torch.ones(5, 3, 4)], layout=torch.jagged)
    x = x.transpose(1, 2)
    y = torch_private.jagged_like(x.values() * 2, x)
    assert y.shape == x.shape and (y._maybe_min_seqlen, y._maybe_max_seqlen) == (2, 5)


def test_disable_dynamo_keeps_a_function_out_of_the_graph():
    def is_xla():
        return torch.compiler.is_dynamo_compiling()

    def add(x, ask):
        return x + ask()

    compiled = torch.compile(add, backend="eager")
    assert compiled(torch.zeros(()), is_xla) == 1
    assert compiled(torch.zeros(()), torch_private.disable_dynamo(is_xla)) == 0


def test_an_export_is_told_from_a_compilation():
    class Flag(nn.Module):
        def forward(self, x):
            return x + int(torch_private.is_exporting())

    x = torch.zeros(())
    assert Flag()(x) == torch.compile(Flag(), backend="eager", fullgraph=True)(x) == 0
    for strict in (False, True):
        assert torch.export.export(Flag(), (x,), strict=strict).module()(x) == 1


@pytest.mark.skipif(not torch_private.CAN_CALL_BACK_FROM_GRAPHS, reason="needs torch 2.11")
def test_an_operator_that_is_kept_in_order_runs_although_nothing_uses_it():
    calls = []

    @torch.library.custom_op("fp8_distopt_tests::note", mutates_args=())
    def note(x: torch.Tensor) -> torch.Tensor:
        calls.append(x)
        return x.clone()

    note.register_fake(torch.empty_like)
    torch_private.keep_in_order(note)
    torch.compile(lambda x: (note(x), note(x), x + 1)[2], backend="aot_eager")(torch.ones(1))
    assert len(calls) == 2


def test_a_fake_tensor_says_when_an_operator_depends_on_values():
    with FakeTensorMode(), pytest.raises(torch_private.DependsOnValues):
        torch.ones(()).item()


def test_dispatch_modes_can_be_read_and_suspended():
    x = torch.ones(1)
    assert torch_private.current_dispatch_mode() is None
    with RecordOps() as mode:
        assert torch_private.current_dispatch_mode() is mode
        with torch_private.no_dispatch_modes():
            x.sin()
        x.cos()
    assert mode.ops == [aten.cos.default]


def test_has_kernel():
    assert torch_private.has_kernel("aten::_scaled_mm", "CPU")
    assert not torch_private.has_kernel("aten::_scaled_mm", "SparseCPU")


def test_trees_of_arguments():
    tree = ([1, "a"], {"b": 2})
    assert torch_private.tree_leaves(tree) == [1, "a", 2]
    assert torch_private.tree_map_only(int, lambda n: -n, tree) == ([-1, "a"], {"b": -2})


def test_a_wrapper_tensor_has_no_memory_and_returns_plain_results():
    class Wrapper(torch.Tensor):
        __torch_function__ = torch_private.disabled_torch_function

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return func(torch.ones(args[0].shape))

    wrapper = torch_private.make_wrapper_tensor(Wrapper, (2, 3), dtype=torch.float16)
    assert (wrapper.shape, wrapper.dtype) == ((2, 3), torch.float16)
    key = torch._C._dispatch_key_parse(torch_private.WRAPPER_KEY)
    assert torch._C._dispatch_keys(wrapper).has(key) and not torch._C._dispatch_keys(torch.ones(1)).has(key)
    with pytest.raises(RuntimeError, match="data pointer"):
        wrapper.data_ptr()
    assert type(wrapper.sum()) is torch.Tensor and wrapper.sum() == 6


def test_fake_tensors_are_recognized():
    with torch._subclasses.FakeTensorMode():
        assert type(nn.Linear(2, 2).weight) is torch_private.FakeTensor


def test_unwrapping_a_functional_tensor_applies_the_writes_to_its_views():
    plain = torch.zeros(2)
    functional = torch._to_functional_tensor(plain)
    functional[1].add_(3)
    unwrapped = torch_private.unwrap_functional(functional)
    assert torch_private.is_functional_tensor(functional)
    assert not torch_private.is_functional_tensor(unwrapped) and unwrapped.tolist() == [0, 3]
    assert torch_private.unwrap_functional(plain) is plain


def test_functionalization_can_be_enabled_inside_a_dispatch():
    key, excluded = torch._C.DispatchKey.Functionalize, []

    class Probe(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            for context in (contextlib.nullcontext, torch_private.functionalization_enabled) * 2:
                with context():
                    excluded.append(torch._C._dispatch_tls_is_dispatch_key_excluded(key))
            return func(*args, **(kwargs or {}))

    with Probe():
        torch.ones(1)
    assert excluded == [True, False] * 2


def test_scaled_mm_multiplies_by_both_scales():
    a, b = (torch.randint(-4, 5, (16, 32)).float() for _ in range(2))
    a8, b8 = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
    product = torch_private.scaled_mm(a8, b8.t(), torch.tensor(0.5), torch.tensor(8.0), out_dtype=a.dtype)
    assert torch.equal(product, 4 * a @ b.t())


def test_bf16_units_are_those_that_the_cpu_lists():
    if not (listing := Path("/proc/cpuinfo")).exists():
        pytest.skip("needs Linux")
    assert torch_private.cpu_has_bf16_units() == ("avx512_bf16" in listing.read_text())


def test_foreach_functions():
    tensors = [torch.zeros(2), torch.zeros(1)]
    torch_private.foreach_copy_(tensors, [torch.tensor([1.0, -5.0]), torch.tensor([2.0])])
    assert torch.stack(torch_private.foreach_norm(tensors, torch.inf)).tolist() == [5, 2]
    torch_private.foreach_maximum_(tensors, [torch.zeros(2), torch.tensor([3.0])])
    assert torch.cat(tensors).tolist() == [1, 0, 3]
    torch_private.foreach_zero_(tensors)
    assert not torch.cat(tensors).any()


def scaled_optimizer():
    param = nn.Parameter(torch.ones(1))
    scaler, optimizer = torch.amp.GradScaler("cpu", init_scale=8), torch.optim.SGD([param], foreach=True)
    return param, scaler, optimizer


def test_the_operators_that_stock_code_runs_on_gradients():
    param, scaler, optimizer = scaled_optimizer()
    scaler.scale(param.sum()).backward()
    for call, op in (
        (lambda: scaler.unscale_(optimizer), torch_private.AMP_UNSCALE_OP),
        (lambda: optimizer.zero_grad(set_to_none=False), aten._foreach_zero_.default),
        (param.grad.double, torch_private.TO_COPY_OP),
    ):
        with RecordOps() as mode:
            call()
        assert op in mode.ops


def test_own_buffers_lists_empty_and_non_persistent_ones():
    module = nn.Sequential(nn.BatchNorm1d(1))
    module.register_buffer("empty", None)
    module.register_buffer("mask", mask := torch.ones(1), persistent=False)
    assert torch_private.own_buffers(module) == [("empty", None, True), ("mask", mask, False)]


def test_join_configures_its_joinables_before_it_asks_for_their_group():
    class Member:
        join_device = None

        def join_hook(self):
            return None

        @property
        def join_process_group(self):
            raise LookupError(
                [(c.enable, c.is_first_joinable) for c in map(torch_private.join_config, members)]
            )

    members = [Member(), Member()]
    with pytest.raises(LookupError, match=r"\[\(True, True\), \(True, False\)\]"):
        Join(members)


def test_a_joinable_can_list_those_of_its_join():
    class Member:
        def join_hook(self):
            raise LookupError(torch_private.joinables_being_set_up() == members)

    members = [Member(), Member()]
    with pytest.raises(LookupError, match="True"):
        Join(members)
    assert torch_private.joinables_being_set_up() == []


def watch_collectives():
    main, seen = threading.get_ident(), []

    def watch():
        while not (found := torch_private.awaited_collective(main, ["barrier"], None)):
            time.sleep(0.01)
        seen.extend([found[0], torch_private.awaited_collective(main, ["all_reduce"], None)])
        torch.distributed.barrier(other)

    other = torch.distributed.new_group()
    assert torch_private.awaited_collective(main, ["barrier"], None) is None
    if torch.distributed.get_rank():
        torch.distributed.barrier(other)
        return torch.distributed.barrier()
    (thread := threading.Thread(target=watch)).start()
    torch.distributed.barrier()
    thread.join()
    assert seen == ["barrier", None]


def test_another_thread_sees_the_collective_that_one_waits_in(ranks):
    ranks.run(2, watch_collectives)


def test_dcps_helpers_show_what_they_copy_and_what_they_set():
    class Watched(dict):
        @property
        def __class__(self):
            seen.append(torch_private.dcp_helper_is_copying())
            return Watched

    def hook(_, state):
        records.append(torch_private.dcp_records_being_set())
        state["state"][0] = (dict if records[-1] else Watched)(state["state"][0])

    model, seen, records = nn.Linear(1, 1, bias=False), [], []
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.register_state_dict_post_hook(hook)
    get_optimizer_state_dict(model, optimizer)
    assert not any(seen)
    saved = get_optimizer_state_dict(model, optimizer, options=StateDictOptions(cpu_offload=True))
    assert any(seen) and records == [[], []]
    set_optimizer_state_dict(model, optimizer, saved, options=StateDictOptions(full_state_dict=True))
    assert records[2][0] is saved["state"]["weight"]


def test_a_grad_scaler_reads_the_overflow_flags_written_to_its_state():
    param, scaler, optimizer = scaled_optimizer()
    assert torch_private.scaler_scale(scaler) is None
    scaler.scale(param.sum()).backward()
    assert torch_private.scaler_state(scaler, optimizer)["stage"].name == "READY"
    scaler.unscale_(optimizer)
    state = torch_private.scaler_state(scaler, optimizer)
    assert state["stage"].name == "UNSCALED" and torch_private.scaler_scale(scaler) == 8
    state["found_inf_per_device"][param.device].fill_(1)
    scaler.update()
    assert torch_private.scaler_scale(scaler) == 4


def test_is_profiling():
    with torch.profiler.profile():
        assert torch_private.is_profiling()
    assert not torch_private.is_profiling()


def test_views_share_a_storage_id_even_without_data():
    a, b = (torch.empty(4, device="meta") for _ in range(2))
    ids = [torch_private.storage_id(tensor.untyped_storage()) for tensor in (a, a[2:], b)]
    assert ids[0] == ids[1] != ids[2]


def test_the_version_counter_sees_a_write_through_a_view():
    tensor = torch.zeros(2)
    before = torch_private.version_counter(tensor)
    tensor[1].add_(1)
    assert torch_private.version_counter(tensor) == before + 1


def test_mutated_arguments():
    assert torch_private.mutated_arguments(aten.add_.Tensor) == [(0, "self")]
    assert torch_private.mutated_arguments(aten.add.out) == [(3, "out")]
    assert torch_private.mutated_arguments(aten._foreach_mul_.Scalar) == [(0, "self")]
    assert torch_private.mutated_arguments(aten.t.default) == []


def test_gradient_hooks_can_be_counted_and_moved():
    old, new = (torch.ones(1, requires_grad=True) for _ in range(2))
    assert torch_private.grad_hook_dicts(old) == (None, None) and torch_private.count_grad_hooks(old) == 0
    handle = old.register_hook(lambda grad: grad * 3)
    old.register_post_accumulate_grad_hook(lambda param: param.grad.add_(1).ndim and None)
    torch_private.set_grad_hook_dicts(new, torch_private.grad_hook_dicts(old))
    new.sum().backward()
    assert new.grad == 4 and torch_private.count_grad_hooks(new) == 1
    handle.remove()
    assert torch_private.count_grad_hooks(new) == 0


def test_a_tensor_of_zeros_without_storage_is_recognized():
    assert torch_private.is_zero_tensor(torch._efficientzerotensor(3))
    assert not torch_private.is_zero_tensor(torch.zeros(3))


def test_a_module_reads_its_parameters_from_the_parameter_dict():
    layer, other = nn.Linear(2, 2), nn.Parameter(torch.ones(2, 2))
    assert torch_private.parameter_dict(layer)["weight"] is layer.weight
    torch_private.set_parameter_dict(layer, {"weight": other, "bias": None})
    assert layer.weight is other and len(list(layer.parameters())) == 1


def test_other_attributes_leave_out_parameters_children_and_the_lists_of_an_rnn():
    model = nn.LSTM(2, 2)
    model.child, model.kept = nn.Tanh(), [model.weight_hh_l0]
    filled = [v for v in torch_private.other_attributes(model) if v and isinstance(v, list | dict)]
    assert [v for v in filled if "weight_hh_l0" not in str(v)] == [model.kept]
    assert not any(isinstance(v, dict) for v in filled)


def test_deleting_a_forward_pre_hook_from_its_dict_removes_it():
    layer, calls = nn.Tanh(), []
    handle = layer.register_forward_pre_hook(lambda *_: calls.append(1))
    layer(torch.ones(1))
    del torch_private.forward_pre_hooks(layer)[handle.id]
    layer(torch.ones(1))
    assert calls == [1]


def test_a_subclasses_torch_function_can_be_turned_off():
    class Marked(torch.Tensor):
        pass

    marked = torch.ones(1).as_subclass(Marked)
    with torch_private.no_subclass_functions():
        assert type(marked + 1) is torch.Tensor
    assert type(marked + 1) is Marked


def get_the_backend():
    assert isinstance(torch_private.backend_of(dist.group.WORLD, torch.device("cpu")), dist.ProcessGroupGloo)


def test_a_group_has_a_backend_for_its_device(ranks):
    ranks.run(2, get_the_backend)


def test_a_tensor_id_follows_a_swap_and_not_new_data():
    a, b = torch.ones(1), torch.ones(1)
    first, second = map(torch_private.tensor_id, (a, b))
    a.data = torch.zeros(2)
    torch.utils.swap_tensors(a, b)
    assert (torch_private.tensor_id(a), torch_private.tensor_id(b)) == (second, first)


def test_a_module_keeps_its_children_in_the_child_dict():
    model = nn.Sequential(nn.Tanh())
    assert torch_private.child_dict(model) == {"0": model[0]}


def test_a_storage_counts_its_tensors_and_can_take_them_to_other_memory():
    flat = torch.arange(8.0)
    storage = flat.untyped_storage()[8:24]
    alone = torch_private.storage_use_count(storage)
    alias = torch.empty(0).set_(storage)
    assert torch_private.storage_use_count(storage) == alone + 1
    if torch_private.CAN_MOVE_STORAGES:
        torch_private.move_storage(storage)
    flat.zero_()
    assert alias.tolist() == ([2, 3, 4, 5] if torch_private.CAN_MOVE_STORAGES else [0] * 4)


def test_clip_grad_norm_is_told_from_its_halves():
    param, seen = nn.Parameter(torch.ones(2)), []
    param.grad = torch.ones(2)
    with mock.patch(
        "torch.stack", lambda norms: seen.append(torch_private.is_in_clip_grad_norm()) or norms[0]
    ):
        nn.utils.get_total_norm([param.grad])
        nn.utils.clip_grad_norm_([param], 1.0)
    assert seen == [False, True]


@pytest.mark.slow
def test_the_pipeline_tracer_is_visible_from_forward():
    model, seen = nn.Sequential(nn.Linear(2, 2)), []
    model[0].register_forward_pre_hook(lambda *_: seen.append(torch_private.is_tracing_pipeline()))
    model(torch.ones(2))
    trace_pipeline(model, (torch.ones(2),))
    assert seen[:2] == [False, True]


def _watch_a_zero_bubble_schedule():
    pipeline, calls, scalings = Pipeline("InterleavedZeroBubble", whole_model()), [], []
    module = pipeline.modules[1]
    module[0].up.bias.register_hook(lambda _: calls.append(torch_private.running_stage_backward()))

    def look_from_another_threads_backward(_grad):
        x = torch.ones((), requires_grad=True)
        x.register_hook(lambda _: from_afar.append(torch_private.running_stage_backward().key))
        (thread := threading.Thread(target=x.backward)).start()
        thread.join()

    from_afar = []
    module[0].up.bias.register_hook(look_from_another_threads_backward)
    divide = mock.patch.object(
        torch.Tensor, "div_", lambda *_: scalings.append(torch_private.stage_is_scaling_grads())
    )
    with divide:
        pipeline.run(0)
    assert [call.is_last for call in calls] == [False, False, False, True]
    assert len(set(from_afar)) == 4 and from_afar == [call.key for call in calls]
    stages = torch.distributed.get_process_group_ranks(pipeline.pp)
    assert all(call.module is module and call.pipeline_ranks == stages for call in calls)
    assert set(torch_private.weights_in(calls[0].weight_groups)) == set(module.parameters())
    assert calls[0].local_modules == list(pipeline.modules)
    assert scalings and all(scalings)
    assert torch_private.running_stage_backward() is None and not torch_private.stage_is_scaling_grads()


def test_looking_for_a_stage_leaves_no_reference_cycle():
    def backward():
        local = torch.ones(1, requires_grad=True)
        local.register_hook(lambda _: torch_private.running_stage_backward())
        local.sum().backward()
        return weakref.ref(local)

    gc.disable()
    try:
        assert backward()() is None
    finally:
        gc.enable()


def test_a_pipeline_stages_calls_are_visible_on_the_stack(ranks):
    ranks.run(2, _watch_a_zero_bubble_schedule)


@pytest.mark.parametrize("kind", torch_private.OptimizerHook.__args__)
def test_optimizer_hooks(kind):
    optimizer, hooks = scaled_optimizer()[2], [lambda *_: None, lambda *_: None]
    for hook in hooks:
        getattr(optimizer, f"register_{kind}_hook")(hook)
    assert torch_private.optimizer_hooks(optimizer, kind) == hooks


@contextlib.contextmanager
def default_group(*arguments, **options):
    dist.init_process_group(*arguments, **options)
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


def test_the_store_and_timeout_of_a_process_group():
    with default_group("gloo", store=(store := dist.HashStore()), rank=0, world_size=1):
        group, keys = dist.new_group([0], timedelta(seconds=77)), store.num_keys()
        torch_private.default_store().set("key", "value")
        assert store.num_keys() == keys + 1
        assert torch_private.group_timeout(group).seconds == 77
    backend = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, timedelta(seconds=78))
    assert torch_private.group_timeout(backend).seconds == 78
    assert torch_private.group_timeout(dist.ProcessGroup(0, 1)) == dist.default_pg_timeout


def test_a_bare_gloo_back_end_takes_its_devices_and_timeout():
    devices = [dist.ProcessGroupGloo.create_device("127.0.0.1") for _ in range(2)]
    store = dist.HashStore()
    backend = torch_private.gloo_backend(store, 0, 1, timedelta(seconds=79), devices)
    assert torch_private.group_timeout(backend).seconds == 79
    assert store.num_keys() == 2  # an address for each device


def test_a_group_without_nccl_has_no_options_to_copy():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert torch_private.copy_of_nccl_options(dist.group.WORLD) is None
    finally:
        dist.destroy_process_group()


def test_an_unlisted_group_takes_no_name_and_splits_no_communicator():
    c10d, device = dist.distributed_c10d, torch.device("cuda", 0)
    with default_group("fake", store=torch_private.fake_store(), rank=2, world_size=4) as world:
        before, world.bound_device_id = (dist.get_pg_count(), c10d._world.pg_config_info), device
        with mock.patch.object(c10d, "_get_split_source", side_effect=AssertionError):
            group = torch_private.unlisted_group([3, 2], "fake", dist.HashStore(), "own", timedelta(hours=1))
            with pytest.raises(AssertionError):
                dist.new_group([2, 3])
        assert (dist.get_process_group_ranks(group), group.rank()) == ([3, 2], 1)
        assert world.bound_device_id == group.bound_device_id == device
        assert len(c10d._world.pg_names) == 1 and dist.get_pg_count() == before[0] + 1  # for the new_group
        assert len(c10d._world.pg_config_info) == len(before[1])  # what the profiler reads


def test_an_abort_is_told_from_a_shutdown():
    seen = []
    for end in (dist.destroy_process_group, dist.distributed_c10d._abort_process_group):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        weakref.finalize(
            torch_private.default_store(), lambda: seen.append(torch_private.is_aborting_groups())
        )
        end()
    assert seen == [False, True]


def test_a_fake_group_needs_no_other_rank():
    with default_group("fake", store=torch_private.fake_store(), rank=7, world_size=8):
        dist.all_reduce(torch.ones(1))
        assert (dist.get_rank(), dist.get_world_size()) == (7, 8)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_dcp_runs_on_one_rank_without_a_warning(tmp_path):
    saved, loaded = {"a": torch.arange(4)}, {"a": torch.zeros(4, dtype=torch.int64)}

    class Saver(dcp.DefaultSavePlanner):
        def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
            super().set_up_planner(saved, storage_meta, is_coordinator)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*single process")
        torch_private.dcp_save(Saver(), dcp.FileSystemWriter(tmp_path))
    dcp.load(loaded, checkpoint_id=tmp_path)
    assert torch.equal(loaded["a"], saved["a"])


def test_an_optimizer_sees_the_options_of_dcps_helpers():
    model, seen = nn.Linear(1, 1), []
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.register_state_dict_pre_hook(lambda _: seen.append(torch_private.dcp_helper_call()))
    optimizer.state_dict()
    get_optimizer_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True))
    full = StateDictOptions(full_state_dict=True)
    saved = get_optimizer_state_dict(model, optimizer, options=full)
    set_optimizer_state_dict(model, optimizer, saved, options=full)
    assert seen == [None, (False, True, True, False), (True, True, False, False), (False, True, False, True)]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_dict_sees_its_saved_entries_only_while_dcp_loads_it(tmp_path):
    class Watched(dict):
        def items(self):
            if saved := torch_private.dcp_saved_entries(self):
                seen.append((saved("c").size, saved("d")))
            return super().items()

    seen, state = [], {"a": [{"b": Watched(c=torch.ones(3))}]}
    dcp.save(state, checkpoint_id=tmp_path)
    assert not seen
    dcp.load(state, checkpoint_id=tmp_path)
    assert set(seen) == {((3,), None)}
    torch_private.register_dict_subclass(Watched)
    assert torch_private.tree_map_only(torch.Tensor, len, state) == {"a": [{"b": {"c": 3}}]}


def test_a_module_with_its_own_state_loader_is_recognized():
    assert torch_private.has_own_state_loader(nn.BatchNorm1d(1))
    assert not torch_private.has_own_state_loader(nn.Linear(1, 1))


def test_a_pickled_tensor_calls_rebuild_tensor():
    assert torch.ones(1).__reduce_ex__(2)[0] is torch_private.rebuild_tensor


def test_the_device_factories_are_cached():
    assert torch_private.device_factories() is torch_private.device_factories()
    assert any(factory.__name__ == "zeros" for factory in torch_private.device_factories())


def test_unpatched_type_ignores_a_patch(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "type", lambda self: "patched")
    assert torch_private.unpatched_type(torch.ones(1)) == "torch.FloatTensor"


def check_distributed_tensors():
    from torch.distributed import fsdp
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    tensor = distribute_tensor(torch.arange(4.0), mesh := init_device_mesh("cpu", (2,)), [Shard(0)])
    assert torch_private.dtensor_local(tensor).is_set_to(tensor.to_local())
    torch_private.set_dtensor_local(tensor, torch.full((2,), float(dist.get_rank())))
    assert tensor.full_tensor().tolist() == [0, 0, 1, 1]

    layer = nn.Linear(2, 2)
    assert layer not in torch_private.fully_sharded_modules()
    assert fsdp.fully_shard(layer, mesh=mesh) in torch_private.fully_sharded_modules()
    assert not torch_private.is_flattened_by_fsdp(layer.weight)
    for original in (False, True):
        cpu = torch.device("cpu")
        wrapped = fsdp.FullyShardedDataParallel(nn.Linear(2, 2), device_id=cpu, use_orig_params=original)
        assert all(map(torch_private.is_flattened_by_fsdp, wrapped.parameters()))


def test_the_local_tensor_of_a_dtensor_and_the_marks_of_fsdp(ranks):
    ranks.run(2, check_distributed_tensors)


def test_every_name_is_tested():
    body = ast.parse(SOURCE.read_text()).body
    defined = {node.name for node in body if isinstance(node, ast.FunctionDef)}
    defined |= {node.targets[0].id for node in body if isinstance(node, ast.Assign)}
    nodes = ast.walk(ast.parse(Path(__file__).read_text()))
    tested = {
        n.attr for n in nodes if isinstance(n, ast.Attribute) and ast.unparse(n.value) == "torch_private"
    }
    assert {name for name in defined if name[0] != "_"} == tested - {"__file__"}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def private_attributes_of_torch_objects():
    param, scaler, optimizer = scaled_optimizer()
    objects = [param, param.untyped_storage(), scaler, optimizer, nn.Module(), aten.add.out, aten.add]
    objects += [dist.ProcessGroup, dist.ProcessGroupGloo._Options]
    return {name for value in objects for name in dir(value) if is_private(name)}


def private_uses(source, torch_attributes):
    """Return each private import from torch, and each private attribute of a torch module or object.

    Types are unknown here, so any attribute that torch's objects have counts, unless the file itself defines
    it. Calling `super()` from an override of one of `nn.Module`'s hooks is the only way to use that hook.
    """
    nodes = list(ast.walk(ast.parse(source)))
    imports = {}  # the bound name of each imported path
    for node in nodes:
        if isinstance(node, ast.Import):
            imports |= {alias.name: alias.asname or alias.name.split(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imports |= {f"{node.module}.{alias.name}": alias.asname or alias.name for alias in node.names}
    imports = {path: name for path, name in imports.items() if path.split(".")[0] == "torch"}
    uses = {path for path in imports if any(map(is_private, path.split(".")))}

    roots = {*imports.values(), "aten"}
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            own |= {node.attr} if ast.unparse(node.value) == "self" else set()
    for node in nodes:
        if isinstance(node, ast.Attribute):
            owner, name = ast.unparse(node.value), node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr", "hasattr"):
            owner, name = ast.unparse(node.args[0]), str(getattr(node.args[1], "value", ""))
        else:
            continue
        is_own = name in own and owner in ("self", "super()")
        if is_private(name) and (owner.split(".")[0] in roots or (name in torch_attributes and not is_own)):
            uses.add(f"{owner}.{name}")
    return uses


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("from torch.utils._pytree import tree_map", {"torch.utils._pytree.tree_map"}),
        ("from torch.utils import _device", {"torch.utils._device"}),
        ("import torch\ntorch._foreach_add_(a, b)", {"torch._foreach_add_"}),
        ("import torch.distributed as d\nd.distributed_c10d._world", {"d.distributed_c10d._world"}),
        ("param._backward_hooks", {"param._backward_hooks"}),
        ("self._parameters", {"self._parameters"}),
        ("getattr(scaler, '_scale')", {"scaler._scale"}),
        ("self._scale = row._replace(a=self._scale)", set()),
        ("def _apply(self): super()._apply()", set()),
    ],
)
def test_the_scan_finds_each_kind_of_use(source, found):
    assert private_uses(source, private_attributes_of_torch_objects()) == found


def test_no_other_module_uses_a_private_torch_name():
    attributes = private_attributes_of_torch_objects()
    paths = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py") if path != SOURCE}
    found = {name: private_uses(path.read_text(), attributes) for name, path in paths.items()}
    assert {name: uses for name, uses in found.items() if uses} == {}


def test_sign_flipping_views_only_set_a_flag():
    number = torch.tensor(1 + 2j)
    conjugate, negative = (op(number) for op in torch_private.SIGN_FLIPPING_VIEWS)
    assert (conjugate.item(), negative.item()) == (1 - 2j, -1 - 2j)
    assert conjugate.data_ptr() == negative.data_ptr() == number.data_ptr()


def test_swappable_rnn_weights():
    layer, inputs = nn.GRU(2, 2), torch.ones(1, 2)
    with pytest.raises(RuntimeError, match="weakref"):
        torch.utils.swap_tensors(layer.bias_hh_l0, nn.Parameter(torch.zeros(6)))
    with torch_private.swappable_rnn_weights(layer):
        with torch_private.swappable_rnn_weights(layer):
            pass
        for param in layer.parameters():
            torch.utils.swap_tensors(param, nn.Parameter(torch.zeros_like(param)))
    assert not layer(inputs)[0].any()
