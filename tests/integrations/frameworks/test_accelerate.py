import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fp8_distopt as fd
from tests.integrations.frameworks import support
from tests.integrations.frameworks.support import ADAMW, CLIP, OPTIONS, launched

pytestmark = pytest.mark.integration


def make_accelerator(ours=True, options=None, **arguments):
    import accelerate  # slow, and only the ranks need it

    from fp8_distopt.integrations.accelerate import Accelerator

    support.reset_accelerate()
    arguments["cpu"] = support.device_type() == "cpu"
    if not ours:
        return accelerate.Accelerator(**arguments)
    return Accelerator(optimizer_options=OPTIONS | (options or {}), **arguments)


def train(ours, folder, epochs=(0, 1), resume=None, fp8=False, options=None, precision="no"):
    accelerator = make_accelerator(ours, options, gradient_accumulation_steps=2, mixed_precision=precision)
    if precision == "fp16":  # Accelerate makes a scaler only on an accelerator
        accelerator.native_amp = True
        accelerator.scaler = torch.amp.GradScaler(support.device_type(), init_scale=2.0**10)
    model = support.make_layers(seed=dist.get_rank() + 10 * bool(resume))
    if fp8:
        fd.convert_to_fp8(model, "delayed")
    optimizer = torch.optim.AdamW(support.make_groups(model), **ADAMW)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
    optimizer, scheduler, model, loader = accelerator.prepare(
        optimizer, scheduler, model, support.make_loader()
    )
    assert isinstance(model, nn.parallel.DistributedDataParallel) != ours
    if resume:
        accelerator.load_state(resume)
    norms, losses = [], []
    for epoch in epochs:
        for number, (x, y) in enumerate(loader):
            with accelerator.accumulate(model):
                loss = nn.functional.mse_loss(model(x), y)
                overflows = precision == "fp16" and (epoch, number, dist.get_rank()) == (0, 2, 1)
                accelerator.backward(loss * 1e30 if overflows else loss)
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(model.parameters(), CLIP).item())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            losses.append(loss.item())
        if epoch in (0, epochs[-1]):
            accelerator.save_state(folder / str(epoch))
    accelerator.wait_for_everyone()
    return {
        "norms": [norm for norm in norms if norm < float("inf")],
        "losses": losses,
        "weights": accelerator.get_state_dict(model),
        "optimizer": torch.load(folder / str(epoch) / "optimizer.bin", weights_only=True),
        "scale": accelerator.scaler and accelerator.scaler.get_scale(),
    }


train_second_epoch = partial(train, epochs=[1])


@launched
def follow_adamw(folder):
    stock = train(False, folder / "stock")
    with support.counted_reductions() as reductions, warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # of a partial state dict, or a confused scheduler
        ours = train(True, folder / "ours")
    assert reductions() == len(ours["norms"]) == 6
    support.assert_same_run(ours, stock)
    support.assert_resumes(train_second_epoch, folder, "0", ours, stock)
    for options in ({"shard_grads": True}, {"shard_size": 1}):
        support.assert_same_run(train(True, folder / "sharded", options=options), stock)


def test_matches_stock_accelerate_across_resumes_and_world_sizes(ranks, tmp_path):
    ranks.run(2, follow_adamw, folder=tmp_path)
    ranks.run(1, support.resume_alone, train=train_second_epoch, folder=tmp_path, saved="0")


@launched
def follow_mixed_precision(folder, precision):
    ours, stock = (train(ours, folder / str(ours), precision=precision) for ours in (True, False))
    support.assert_same_run(ours, stock, tolerance=1e-2)
    if precision == "fp16":
        assert (ours["scale"], len(ours["norms"])) == (stock["scale"], 5) == (2.0**9, len(stock["norms"]))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_stock_accelerate(ranks, tmp_path, precision):
    ranks.run(2, follow_mixed_precision, folder=tmp_path, precision=precision)


@launched
def learn_in_fp8(folder):
    settings = {"fp8": True, "options": {"precision": "compact"}, "precision": "bf16"}
    whole = train(True, folder / "whole", range(8), **settings)
    assert sum(whole["losses"][-5:]) < sum(whole["losses"][:5]) / 2
    resumed = train(True, folder / "resumed", range(1, 8), folder / "whole" / "0", **settings)
    support.assert_identical(resumed, whole)


def test_an_fp8_model_learns_and_resumes_exactly(ranks, tmp_path):
    ranks.run(2, learn_in_fp8, folder=tmp_path)


def prepared(accelerator):
    model = support.make_layers(seed=0)
    return accelerator.prepare(model, torch.optim.AdamW(model.parameters(), **ADAMW))


def backward(accelerator, model):
    accelerator.backward(model(torch.ones(2, 16) + dist.get_rank()).square().sum())


@launched
def save_slowly(folder):
    accelerator = make_accelerator()
    prepared(accelerator)
    with support.slow_saves():
        accelerator.save_state(folder)
        assert (folder / "optimizer.bin").exists()
    accelerator.load_state(folder)


@pytest.mark.slow
def test_a_write_that_outlasts_the_timeout_is_waited_for(ranks, tmp_path):
    ranks.run(2, save_slowly, folder=tmp_path)


@launched
def save_on_rank_0(folder):
    import safetensors.torch

    accelerator = make_accelerator(save_timeout=0.2)
    model, optimizer = prepared(accelerator)
    backward(accelerator, model)
    optimizer.step()
    if accelerator.is_main_process:
        accelerator.save_model(model, folder / "model")
        with pytest.raises(fd.UsageError, match=r"save_state\(\), but 1 of the other ranks.*every rank"):
            accelerator.save_state(folder / "state")
        assert not (folder / "state").exists()
    accelerator.wait_for_everyone()
    with accelerator.full_state_dicts("this test", writes=accelerator.is_main_process):
        assert bool(optimizer.state_dict()) == accelerator.is_main_process  # the others hold no copy
    saved = safetensors.torch.load_file(folder / "model" / "model.safetensors")
    torch.testing.assert_close(saved, dict(model.state_dict()), rtol=0, atol=0)


def test_rank_0_alone_saves_weights_and_gets_an_error_for_the_state(ranks, tmp_path):
    ranks.run(2, save_on_rank_0, folder=tmp_path)


@launched
def clip_in_other_ways():
    """Clipping holds for one step, adds up as torch's does, and ends with the gradients that it was for."""
    runs = []
    for ours in (True, False):
        accelerator = make_accelerator(ours)
        model, optimizer = prepared(accelerator)
        norms = []
        for limits, steps in [
            ([], True),
            ([0.5, 2.0], True),
            ([], True),
            ([1e-3], False),
            ([torch.inf], True),
        ]:
            backward(accelerator, model)
            norms += [accelerator.clip_grad_norm_(model.parameters(), limit) for limit in limits]
            if not limits:
                accelerator.clip_grad_value_(model.parameters(), 0.05)
                norms.append(accelerator.clip_grad_norm_(list(model.parameters())[:2], 0.1, norm_type=1))
            if steps:
                optimizer.step()
            model.zero_grad()
        state = optimizer.optimizer.full_state_dict() if ours else optimizer.state_dict()
        runs.append((torch.stack(norms), [record["exp_avg"] for record in state["state"].values()]))
    torch.testing.assert_close(*runs, rtol=1e-3, atol=1e-5)


def test_clip_applies_only_to_the_current_gradients(ranks):
    ranks.run(2, clip_in_other_ways)


@launched
def convert_other_optimizers():
    accelerator = make_accelerator()
    model = support.make_layers(seed=0)
    optimizer = torch.optim.Adam(model.named_parameters(), **ADAMW)
    model(torch.ones(2, 16)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    moment, hook = optimizer.state[model[0].weight]["exp_avg"].clone(), mock.Mock()
    optimizer.register_step_post_hook(hook)
    model, _ = accelerator.prepare(model, optimizer)
    assert torch.equal(optimizer.full_state(model[0].weight)["exp_avg"], moment)
    backward(accelerator, model)
    optimizer.step()
    assert (hook.call_count, optimizer.full_state(model[0].weight)["step"]) == (1, 2)

    with pytest.raises(fd.ConfigError, match="DistributedAdam already"):
        accelerator.prepare(fd.DistributedAdam(model.parameters()))
    own = fd.DistributedAdam(model.parameters())
    assert type(accelerator)(cpu=True).prepare(own).optimizer is own


def test_state_and_hooks_survive_the_conversion(ranks):
    ranks.run(2, convert_other_optimizers)


@launched
def refuse():
    import accelerate.utils

    hook = accelerate.utils.DistributedDataParallelKwargs(
        comm_hook=accelerate.utils.DDPCommunicationHookType.FP16
    )
    for arguments, message in [
        ({"options": {"lr": 1}}, "cannot hold 'lr'.*precision"),
        ({"save_timeout": 0}, "save_timeout=0"),
        ({"kwargs_handlers": [hook]}, "comm_hook"),
    ]:
        with pytest.raises(fd.ConfigError, match=message):
            make_accelerator(**arguments)
    stock = make_accelerator(ours=False)
    accelerator_class = type(make_accelerator())
    for owner, change, message in [
        (stock.state, {"distributed_type": accelerate.DistributedType.FSDP}, "set up for FSDP"),
        (stock, {"fp8_enabled": True}, "convert_to_fp8"),
        (stock.state, {"num_processes": 1}, "has 2 ranks, but Accelerate sees 1"),
    ]:
        with mock.patch.dict(vars(owner), change), pytest.raises(fd.ConfigError, match=message):
            accelerator_class.adopt(stock, None, 1.0)

    accelerator = make_accelerator()
    model = accelerator.prepare(support.make_layers(seed=0))
    with pytest.raises(fd.UsageError, match="nothing averages"):
        backward(accelerator, model)
    model.zero_grad()
    for optimizer, message in [
        (torch.optim.SGD(model.parameters()), "SGD"),
        (torch.optim.Adam(model.parameters(), weight_decay=0.1), "adds its weight decay"),
        (torch.optim.AdamW(model.parameters(), amsgrad=True), "amsgrad"),
    ]:
        with pytest.raises(fd.ConfigError, match=message):
            accelerator.prepare(optimizer)
        assert not isinstance(optimizer, fd.DistributedAdam)
    with pytest.raises(fd.RankMismatchError, match="'weight'"):
        accelerator.prepare(nn.Linear(2, 2 + dist.get_rank()))


def test_unsupported_uses_are_rejected_by_name(ranks):
    ranks.run(2, refuse)


@launched
def save_every_weight(folder):
    from safetensors.torch import load_file

    def two_models_and_an_unfrozen_layer(model):
        other = nn.Linear(3, 3).requires_grad_(False)
        params = [*model.parameters(), *other.parameters()]
        _, _, optimizer = accelerator.prepare(model, other, torch.optim.AdamW(params))
        other.requires_grad_(True)
        return optimizer

    def an_optimizer_without_its_model(model):
        own = fd.DistributedAdam(model.parameters(), kernels="torch")
        return accelerator.prepare(model, own)[1]

    for prepare in (two_models_and_an_unfrozen_layer, an_optimizer_without_its_model):
        accelerator, model = make_accelerator(), support.make_layers(seed=0)
        if prepare is an_optimizer_without_its_model:
            accelerator = type(accelerator)(cpu=True)
        optimizer = prepare(model)
        backward(accelerator, model)
        optimizer.step()
        accelerator.save_model(model, folder)
        accelerator.wait_for_everyone()
        torch.testing.assert_close(
            load_file(folder / "model.safetensors"), model.state_dict(), rtol=0, atol=0
        )
        accelerator.wait_for_everyone()


def test_weights_that_share_a_bucket_are_not_taken_for_tied(ranks, tmp_path):
    ranks.run(2, save_every_weight, folder=tmp_path)


@launched
def keep_tensors_by_rank():
    import accelerate.utils

    handler = accelerate.utils.DistributedDataParallelKwargs(broadcast_buffers=False)
    accelerator = make_accelerator(kwargs_handlers=[handler])
    model = nn.BatchNorm1d(2)
    model.running_mean += dist.get_rank()
    _, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    optimizer.step()
    assert model.running_mean.tolist() == [dist.get_rank()] * 2
    model._ddp_params_and_buffers_to_ignore = ["weight"]
    with pytest.raises(fd.ConfigError, match="_ddp_params_and_buffers_to_ignore"):
        make_accelerator().prepare(model)


def test_tensors_that_ddp_would_leave_to_each_rank_are_not_overwritten(ranks):
    ranks.run(2, keep_tensors_by_rank)


@launched
def join_uneven_inputs():
    accelerator = make_accelerator()
    model, optimizer = prepared(accelerator)
    # Accelerate joins only on accelerators.
    is_multi_device = mock.patch.object(type(accelerator), "multi_device", True)
    with is_multi_device, accelerator.join_uneven_inputs([model], even_batches=False):
        for _ in range(1 + 2 * dist.get_rank()):
            backward(accelerator, model)
            accelerator.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
    optimizer.optimizer.check_replicas()
    assert optimizer.optimizer.full_state(model[0].weight)["step"] == 3


def test_uneven_inputs_can_be_joined(ranks):
    ranks.run(2, join_uneven_inputs)
