"""What cannot work says so."""

import math

import pytest
import torch
from torch import nn

import fp8_distopt as fd
from fp8_distopt.integrations.apex import DistributedFusedAdam
from tests.models import loss_of, mlp, train
from tests.oracle import rank


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("lr", -1.0),
        ("lr", math.nan),
        ("lr", "3e-4"),
        ("lr", 1e300),
        ("lr", torch.tensor(-1.0)),
        ("betas", (0.9, 1.0)),
        ("betas", 0.9),
        ("eps", -1e-8),
        ("weight_decay", math.inf),
        ("max_grad_norm", 0),
        ("bucket_cap_mb", -1),
        ("precision", "fast"),
        ("kernels", "cuda"),
        ("transport", "pigeon"),
        ("transport", "native"),
        ("process_group", -100),
        ("model", "gpt"),
    ],
)
def test_a_bad_option_is_named_and_harms_no_earlier_optimizer(option, value):
    model = mlp()
    earlier = fd.DistributedAdam(model.parameters())
    with pytest.raises(fd.ConfigError, match=option):
        fd.DistributedAdam(model.parameters(), **{option: value})
    train(model, earlier, 1)
    assert earlier.grad_norm > 0


def test_a_bad_assignment_to_a_group_is_refused():
    optimizer = fd.DistributedAdam(mlp().parameters())
    with pytest.raises(fd.ConfigError, match="lr=nan"):
        optimizer.param_groups[0]["lr"] = math.nan
    assert optimizer.param_groups[0]["lr"] == 1e-3


def overlapping_views():
    base = torch.zeros(8)
    return [nn.Parameter(base[:5]), nn.Parameter(base[4:])]


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [nn.Parameter(torch.zeros(2, dtype=torch.complex64))], "complex64"),
        (lambda: [nn.Parameter(torch.zeros(2).to(torch.float8_e4m3fn))], "convert_to_fp8"),
        (lambda: [nn.Parameter(torch.zeros(2, device="meta"))], "no values yet"),
        (lambda: nn.LazyLinear(3).parameters(), "no values yet"),
        (lambda: [nn.Parameter(torch.eye(2).to_sparse())], "sparse"),
        (lambda: [nn.Parameter(torch.zeros(2))] * 2, "listed twice"),
        (overlapping_views, "same memory"),
        (lambda: [{"params": []}], "empty"),
        (lambda: [{"params": mlp().parameters(), "amsgrad": True}], "amsgrad"),
    ],
)
def test_unsuitable_parameters_are_refused(make, message):
    with pytest.raises(fd.ConfigError, match=message):
        fd.DistributedAdam(make())


def test_a_parameter_unfrozen_later_is_not_silently_left_out():
    model = mlp()
    model[0].bias.requires_grad_(False)
    optimizer = fd.DistributedAdam(model.named_parameters())
    with pytest.raises(fd.UsageError, match="no optimizer state"):
        optimizer.full_state(model[0].bias)
    model[0].bias.requires_grad_(True)
    train(model, optimizer, 1)
    assert optimizer.full_state(model[0].bias)["step"] == 1


@pytest.mark.parametrize(
    "edit",
    [
        lambda optimizer: optimizer.param_groups[0]["params"].append(nn.Parameter(torch.ones(1))),
        lambda optimizer: optimizer.param_groups[0]["params"].pop(),
        lambda optimizer: optimizer.param_groups.append({**optimizer.defaults, "params": []}),
        lambda optimizer: optimizer.state.clear(),
        lambda optimizer: setattr(optimizer, "state", {}),
    ],
)
def test_edits_to_the_optimizers_containers_are_not_ignored(edit):
    model = mlp()
    optimizer = fd.DistributedAdam(model.parameters())
    with pytest.raises(fd.UsageError, match="new optimizer"):
        edit(optimizer)
        train(model, optimizer, 1)


def test_a_gradient_cannot_take_another_shape():
    model = mlp()
    optimizer = fd.DistributedAdam(model.parameters())
    loss_of(model, 0).backward()
    model.to("cpu")
    with pytest.raises(fd.UsageError, match="of its own shape"):
        model[0].bias.grad.data = torch.zeros(1)
    with pytest.raises(fd.UsageError, match="on a clone"):
        model[0].weight.grad.t_()
    optimizer.step()
    assert optimizer.full_state(model[0].bias)["exp_avg"].any()


def leave_a_layer_out():
    model = mlp()
    optimizer = fd.DistributedAdam(model[1:].parameters(), model=model)
    with pytest.warns(UserWarning, match=r"'0.weight'.*nothing averages"):
        train(model, optimizer, 1)


def test_a_trainable_parameter_that_nobody_averages_gets_a_warning(ranks):
    ranks.run(2, leave_a_layer_out)


def test_converting_after_the_optimizer_is_refused():
    model = mlp()
    optimizer = fd.DistributedAdam(model.parameters())
    with pytest.raises(fd.UsageError, match="before building the optimizer"):
        fd.convert_to_fp8(model)
    train(model, optimizer, 1)
    assert type(model[0]) is nn.Linear


def disagree():
    odd_one = rank() == 2
    with pytest.raises(fd.RankMismatchError, match=r"Rank 0 has '0.weight'.*32, 32.*rank 2 .*48, 48"):
        fd.DistributedAdam(mlp(width=48 if odd_one else 32).named_parameters())
    with pytest.raises(fd.RankMismatchError, match=r"float32.*e4m3"):
        fd.DistributedAdam((fd.convert_to_fp8(mlp()) if odd_one else mlp()).parameters())
    with pytest.raises(fd.RankMismatchError, match="bucket_cap_mb"):
        fd.DistributedAdam(mlp().parameters(), bucket_cap_mb=1 + odd_one)

    wrapped = nn.parallel.DistributedDataParallel(mlp())
    with pytest.raises(fd.ConfigError, match="Remove the wrapper"):
        fd.DistributedAdam(wrapped.parameters(), model=wrapped)
    with pytest.raises(fd.UsageError, match="DistributedDataParallel"):
        train(wrapped, fd.DistributedAdam(wrapped.parameters()), 1)


def test_different_models_or_a_ddp_wrapper_fail_on_every_rank(ranks):
    ranks.run(3, disagree)


def one_weight(kind=fd.DistributedAdam, **options):
    """With these settings a step moves the weight by a thousandth of the gradient that it applied."""
    model = torch.nn.ParameterList([torch.zeros(4)])
    settings = {"lr": 1.0, "eps": 1e3, "betas": (0.0, 0.0), "weight_decay": 0.0, "kernels": "torch"}
    return model, kind(model.parameters(), **settings, **options)


@pytest.mark.parametrize("then", ["nothing", "backward", "assign"])
def test_a_step_that_fails_halfway_leaves_nothing_to_the_next(monkeypatch, then):
    model, optimizer = one_weight()
    (5 * model[0].sum()).backward()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("fp8_distopt.kernels.reference.sum_squares", lambda *_: 1 / 0)
        optimizer.step()
    if then == "backward":
        model[0].sum().backward()
    elif then == "assign":
        model[0].grad = torch.ones(4)
    optimizer.step()
    assert model[0][0].item() == pytest.approx(0 if then == "nothing" else -1e-3, rel=0.01)


@pytest.mark.parametrize(
    "use",
    [
        lambda optimizer: optimizer.no_sync().__enter__(),
        lambda optimizer: optimizer.wait_for_params(),
        lambda optimizer: setattr(optimizer, "max_grad_norm", 1.0),
        lambda optimizer: optimizer.step(lambda: 1 / 0),
    ],
)
@pytest.mark.parametrize("kind", [fd.DistributedAdam, DistributedFusedAdam])
def test_every_use_of_a_released_optimizer_is_an_error(use, kind):
    model, optimizer = one_weight(kind)
    _newer = fd.DistributedAdam(model.parameters(), kernels="torch")
    with pytest.raises(fd.UsageError, match="no longer be used"):
        use(optimizer)


def test_a_subclass_may_keep_its_own_step_counter():
    class Counting(fd.DistributedAdam):
        _step = _max_norm = 0

    model, optimizer = one_weight(Counting)
    model[0].sum().backward()
    optimizer.step()
    assert model[0][0].item() == pytest.approx(-1e-3, rel=0.01)
