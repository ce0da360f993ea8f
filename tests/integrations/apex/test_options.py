"""Each of Apex's options, against DDP plus AdamW on two ranks."""

import inspect
import warnings

import pytest
import torch
import torch.distributed as dist

import fp8_distopt as fd
from fp8_distopt.integrations.apex import DistributedFusedAdam
from tests import internals, oracle
from tests.integrations.apex.twins import EXACT, HYPER, Twins, build
from tests.models import loss_of, mlp, train
from tests.replay import capture

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

SAME_RESULT = [
    {},
    {"adam_w_mode": False},
    {"average_grad_sync": False},
    {"overlap_grad_sync": False},
    {"overlap_param_sync": True},
    {"overlap_param_sync": True, "with_model": True},
    {"contiguous_param_buffer": True, "contiguous_grad_buffer": True, "nccl_ub": True},
    {"bucket_cap_mb": 100, "pipeline_size": 1, "store_params": False, "device": "cpu"},
    {"capturable": True},
    {"shard_grads": True},
    {"param_sync_dtype": torch.int32},
    {"param_sync_dtype": torch.int64},
    {"grad_sync_dtype": FP16},
    {"dtype": FP16, "param_sync_dtype": FP32},
    {"weights": torch.float64, "param_sync_dtype": torch.float64},
]


def follow(options):
    Twins(**options).train(2).train(1, no_sync=False).compare()


@pytest.mark.parametrize("options", SAME_RESULT, ids=lambda options: "-".join(options))
def test_matches_ddp_with_adamw(ranks, options):
    ranks.run(2, follow, options=options)


def follow_in_formats(options, bytes_held):
    twins = Twins(bucket_cap_mb=1, **options).train()
    twins.compare(gap=0.02)
    report = twins.optimizer.memory_report()["held"]
    padded = report["weights"] // options["weights"].itemsize
    held = report["gradients"] / padded, report["masters"] * 2 / padded, report["moments"] * 2 / padded
    assert held == bytes_held
    for param in twins.params:
        oracle.assert_is_cast_of(param, twins.optimizer.full_state(param)["master"])


REMAINDERS = {"param_sync_dtype": BF16, "store_params": False, "store_param_remainders": True}


@pytest.mark.parametrize(
    ("options", "bytes_held"),  # per gradient, master and pair of moments
    [
        ({"weights": BF16}, (4, 4, 8)),
        ({"weights": FP16, "param_sync_dtype": FP16}, (4, 4, 8)),
        ({"weights": BF16, **REMAINDERS}, (4, 2, 8)),
        ({"weights": BF16, "dtype": BF16}, (2, 2, 4)),
        ({"weights": FP32, "grad_sync_dtype": BF16}, (2, 0, 8)),
        (
            {"weights": BF16, "dtype": FP16, "with_scaled_states": True, "param_sync_dtype": torch.int},
            (4, 2, 4),
        ),
    ],
)
def test_dtypes_set_the_bytes_that_are_held(ranks, options, bytes_held):
    ranks.run(2, follow_in_formats, options=options, bytes_held=bytes_held)


def narrowed(master, weights, wire):
    values = master.detach().to(weights)
    if wire.is_floating_point:
        return values.to(wire).to(weights)
    bits = values.view({2: torch.int16, 4: torch.int32}[weights.itemsize])
    dropped = 8 * (weights.itemsize - wire.itemsize)
    return (bits >> dropped << dropped).view(weights)


def gather_narrowly(weights, wire):
    twins = Twins(
        weights,
        lambda index, master: narrowed(master, weights, wire),
        param_sync_dtype=wire,
        overlap_param_sync=True,
        with_model=True,
    )
    optimizer = twins.train().optimizer
    twins.compare(gap=0.02)
    for param in twins.model.parameters():
        oracle.assert_same_bits(param, narrowed(optimizer.full_state(param)["master"], weights, wire))
    gradients, sent = (optimizer.memory_report()["sent"][kind] for kind in ("gradients", "weights"))
    assert sent == gradients // 4 * wire.itemsize

    written = torch.full_like(twins.params[0], 1.126)
    twins.params[0].data.copy_(written)
    kept = optimizer.full_state(twins.params[2])["master"]
    optimizer.param_groups[0]["lr"] = 0.0
    train(twins.model, optimizer, 1)
    oracle.assert_same_bits(optimizer.full_state(twins.params[0])["master"], written.float())
    oracle.assert_same_bits(optimizer.full_state(twins.params[2])["master"], kept)


@pytest.mark.parametrize(("weights", "wire"), [(FP32, BF16), (FP32, torch.int16), (FP16, torch.uint8)])
def test_a_narrow_param_sync_dtype_narrows_the_weights_but_not_the_masters(ranks, weights, wire):
    ranks.run(2, gather_narrowly, weights=weights, wire=wire)


def choose_per_parameter(all_chosen):
    twins = Twins(bucket_cap_mb=1)
    optimizer, params = twins.optimizer, twins.params
    optimizer.init_params_bucket(params[0], dtype=BF16)
    optimizer.init_params(iter(params[1:3]), grad_sync_dtype=BF16)
    optimizer.init_params(params[:2], param_sync_dtype=torch.uint8)  # too late for these
    optimizer.init_params(params[4], param_sync_dtype=BF16)
    if all_chosen:
        optimizer.init_params()
    twins.backward()  # nothing else tells the optimizer that the choices have ended
    optimizer.step()
    twins.step_reference()
    twins.compare(gap=0.02)

    def fit_bf16(key):
        values = [p if key == "weight" else optimizer.full_state(p)[key] for p in params]
        return [index for index, value in enumerate(values) if torch.equal(value, value.to(BF16).float())]

    assert (fit_bf16("exp_avg"), fit_bf16("weight"), fit_bf16("master")) == ([0], [4], [])
    assert optimizer.memory_report()["held"]["wire_pool"] > 0


@pytest.mark.parametrize("all_chosen", [True, False])
def test_init_params_sets_dtypes_per_parameter(ranks, all_chosen):
    ranks.run(2, choose_per_parameter, all_chosen=all_chosen)


def test_init_params_sets_the_buckets_and_their_order():
    model = mlp(depth=2)
    optimizer, params = build(model, bucket_cap_mb=1), list(model.parameters())
    optimizer.init_params_bucket(params[2:4])
    optimizer.init_params_bucket(params[:2])
    with pytest.warns(UserWarning, match="Consider decreasing the bucket_cap_mb argument"):
        optimizer.init_param_buffer()
    members = [{id(info.param) for info, _ in b.members.values()} for b in internals.buckets(optimizer)]
    assert members == [set(map(id, part)) for part in (params[2:4], params[:2], params[4:])]


def replicate():
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    twins = Twins(distributed_process_group=alone, redundant_process_group=dist.group.WORLD)
    twins.train().compare()
    held = twins.optimizer.memory_report()["held"]
    assert held["moments"] == 2 * held["weights"]
    with pytest.raises(RuntimeError, match="sizes multiply"):
        build(mlp(), distributed_process_group=alone)

    model, twin = mlp(), mlp()
    train(model, build(model, process_group=alone, weight_decay=0.02, lr=2e-2), 2)
    train(twin, torch.optim.AdamW(twin.parameters(), **HYPER | {"weight_decay": 0.02, "lr": 2e-2}), 2)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), **EXACT)
    dist.destroy_process_group(alone)


def test_process_groups(ranks):
    ranks.run(2, replicate)


def leave_bias_uncorrected():
    twins = Twins(bias_correction=False)
    for master in twins.masters:  # so late that AdamW's corrections are 1
        zeros = {key: torch.zeros_like(master) for key in ("exp_avg", "exp_avg_sq")}
        twins.reference.state[master] = {"step": torch.tensor(1000.0), **zeros}
    twins.train()
    for state in twins.reference.state.values():
        state["step"] -= 1000
    twins.compare()


def test_bias_correction_off(ranks):
    ranks.run(2, leave_bias_uncorrected)


@pytest.mark.filterwarnings("ignore:The buckets")
def test_a_captured_step_follows_the_learning_rate_tensor():
    def run(replayed):
        model, x = mlp(depth=1), torch.zeros(8, 32)
        optimizer = build(model, capturable=True, contiguous_grad_buffer=True)

        def iteration():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.clip_grad_norm(0.01, list(model.parameters())[1:])
            optimizer.step()

        iteration()
        iteration = capture(iteration)[0] if replayed else iteration
        for step in range(3):
            x.normal_()
            optimizer.param_groups[0]["lr"].fill_(0.1 / (step + 1))
            iteration()
        assert optimizer.state["step"] == 4
        return model.state_dict()

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


def train_fp8():
    models = [fd.convert_to_fp8(mlp()) for _ in range(2)]
    ours = build(models[0], param_sync_dtype=FP32, weight_decay=0.02, lr=2e-2)
    ours.init_params(
        [p for p in ours.parameters() if isinstance(p, fd.Fp8Weight)], param_sync_dtype=torch.uint8
    )
    core = fd.DistributedAdam(
        models[1].parameters(), **HYPER | {"weight_decay": 0.02, "lr": 2e-2}, kernels="torch"
    )
    train(models[0], ours, 3)
    train(models[1], core, 3)
    oracle.assert_same_snapshots(oracle.snapshot(models[0], ours), oracle.snapshot(models[1], core))


def test_fp8_weights_train_as_under_distributed_adam(ranks):
    ranks.run(2, train_fp8)


@pytest.mark.filterwarnings("ignore:The buckets")
def test_unused_parameter_steps_as_in_apex_and_frozen_one_does_not():
    used, unused, frozen, late = (torch.nn.Parameter(torch.ones(3)) for _ in range(4))
    frozen.requires_grad_(False)
    optimizer = DistributedFusedAdam([used, unused, frozen], lr=0.5, weight_decay=0.5, kernels="torch")
    for step in range(2):
        if step:
            optimizer.add_param_group({"params": late})
        used.sum().backward()
        optimizer.step()
    assert [p[0].item() for p in (unused, frozen, late)] == [0.75**2, 1, 0.75]
    assert optimizer.full_state(late)["step"] == optimizer.state["step"] == 2
    assert optimizer.parameter(1, 0) is late


def test_the_arguments_have_apexs_order_and_defaults():
    listed = list(inspect.signature(DistributedFusedAdam).parameters.values())[1:27]
    assert " ".join(f"{p.name}={p.default}" for p in listed) == (
        "lr=0.001 bias_correction=True betas=(0.9, 0.999) eps=1e-08 adam_w_mode=True weight_decay=0.0 "
        "amsgrad=False dtype=torch.float32 grad_sync_dtype=None param_sync_dtype=None device=cuda "
        "process_group=None distributed_process_group=None redundant_process_group=None "
        "average_grad_sync=True overlap_grad_sync=True overlap_param_sync=False bucket_cap_mb=100.0 "
        "pipeline_size=2 contiguous_param_buffer=False contiguous_grad_buffer=False store_params=True "
        "store_param_remainders=False with_scaled_states=False nccl_ub=False capturable=False"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"amsgrad": True}, "amsgrad"),
        ({"dtype": torch.float64}, "dtype=torch.float64"),
        ({"grad_sync_dtype": torch.int32}, "grad_sync_dtype"),
        ({"param_sync_dtype": "bf16"}, "param_sync_dtype"),
        ({"device": "cuda:1"}, "parameters are on cpu"),
        ({"store_param_remainders": True}, "store_params=False"),
        ({"store_param_remainders": True, "store_params": False}, "param_sync_dtype=torch.bfloat16"),
        ({"with_scaled_states": True}, "16-bit"),
        ({"with_scaled_states": True, "dtype": BF16, "store_params": False}, "store_params=True"),
        ({"shard_grads": True, "contiguous_grad_buffer": True}, "one of the two"),
        ({"process_group": dist.GroupMember.NON_GROUP_MEMBER}, "belongs to"),
        ({"bucket_cap_mb": 0}, "bucket_cap_mb"),
    ],
)
def test_invalid_options_are_rejected_by_name(options, message):
    with pytest.raises(fd.ConfigError, match=message):
        build(mlp(depth=1), **options)


def warn():
    with pytest.warns(UserWarning, match="dtype and grad_sync_dtype is widened"):
        DistributedFusedAdam(mlp().parameters(), dtype=FP16, kernels="torch")
    model = mlp()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer = DistributedFusedAdam(model.parameters(), bucket_cap_mb=0.004, kernels="torch")
        loss_of(model, 0).backward()
        optimizer.step()


def test_options_with_less_effect_than_in_apex_warn(ranks):
    ranks.run(2, warn)
