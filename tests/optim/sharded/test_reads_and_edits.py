"""What a program may do with sharded weights outside forward and backward."""

import copy
import io
import logging
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fp8_distopt as fd
from fp8_distopt.comm import watchdog
from fp8_distopt.optim.sharded import exchange
from fp8_distopt.runtime import devices
from tests.optim.sharded.twins import Lm, assert_twins_agree, build, loss_of, tokens, train
from tests.oracle import assert_same_snapshots, rank, snapshot


def reads():
    def program(model, optimizer):
        train(model, optimizer, steps=1, micro_batches=1)
        params, saved = list(model.parameters()), io.BytesIO()
        torch.save(model, saved)
        saved.seek(0)
        copies = [copy.deepcopy(model), torch.load(saved, weights_only=False)]
        view = model.positions.detach().t()[3:, 1::2]
        results = [
            nn.utils.get_total_norm(params),
            nn.utils.parameters_to_vector(params).detach(),
            torch.tensor(view.tolist()),
            torch.tensor(model.positions.detach().numpy()),
            model.blocks[0].up.weight.codes.clone(),
            model.embedding.weight[:48] + model.blocks[3].up.weight * model.blocks[0].up.weight,
        ]
        results += train(model, optimizer, steps=1, first=1, micro_batches=1)
        with torch.inference_mode():
            results += [model(tokens(5)), view.reshape(-1) + 0]
        if rank() == 0:  # the copies are whole
            results += [each(tokens(5)) for each in copies]
        dist.barrier()
        return [result.detach() for result in results]

    assert_twins_agree(program, recipe="mxfp8")


def test_weights_can_be_read_in_any_way_by_all_ranks(ranks):
    ranks.run(2, reads)


def edits(recipe):
    @torch.no_grad()
    def edit(model):
        torch.manual_seed(1)
        nn.init.trunc_normal_(model.blocks[0].up.weight, std=0.1)
        model.embedding.weight[3].zero_()
        model.positions.data *= 0.5
        torch._foreach_mul_(list(model.parameters()), 0.9)
        model.blocks[1].down.weight.data = torch.randn(64, 48) / 8
        model.blocks[2].up.weight.copy_(model.embedding.weight[:48] / 8)

    def program(model, optimizer):
        losses = train(model, optimizer, steps=1, micro_batches=1)
        edit(model)
        losses += train(model, optimizer, steps=1, first=1, micro_batches=1)
        earlier = [param.data for param in model.parameters()]
        for param, other in zip(model.parameters(), Lm(seed=3).parameters(), strict=True):
            param.data = other.data  # as an average is swapped in and out
        losses.append(loss_of(model, 9).detach())
        for param, values in zip(model.parameters(), earlier, strict=True):
            param.data = values
        kept, model.positions.data = model.positions.data, torch.ones(9, 64)
        losses += train(model, optimizer, steps=1, first=2, micro_batches=1)
        model.load_state_dict(Lm(seed=4).state_dict())
        return [*losses, kept + 0, *train(model, optimizer, steps=1, first=3, micro_batches=1)]

    assert_twins_agree(program, recipe=recipe)


@pytest.mark.parametrize("recipe", ["mxfp8", pytest.param(None, marks=pytest.mark.slow)])
def test_edits_on_all_ranks_need_no_context(ranks, recipe):
    ranks.run(2, edits, recipe=recipe)


def edits_of_rank_zero():
    model, optimizer = build(shard_params=True)
    train(model, optimizer, steps=1, micro_batches=1)
    block, others = model.blocks[1], {name: p.detach() + 0 for name, p in model.blocks[2].named_parameters()}
    values = torch.linspace(-64, 64, 48 * 64).view(48, 64).to(torch.float8_e4m3fn).float()
    with optimizer.gathered_params([block, "positions"]), torch.no_grad():
        if rank() == 0:
            block.up.weight.copy_(values)
            model.positions.fill_(0.25)
            block(torch.ones(1, 64))
        dist.barrier()
    assert torch.equal(block.up.weight, values) and torch.equal(model.positions, torch.full((9, 64), 0.25))
    assert torch.equal(optimizer.full_state(block.up.weight)["master"], values)
    assert all(torch.equal(p, others[name]) for name, p in model.blocks[2].named_parameters())
    optimizer.check_replicas()
    with optimizer.gathered_params():
        alone = model(tokens(0)) if rank() == 1 else None
        dist.barrier()
    together = model(tokens(0))
    assert alone is None or torch.equal(alone, together)


def test_gathered_params_lets_one_rank_read_and_rank_zero_edit(ranks):
    ranks.run(2, edits_of_rank_zero)


def edit_after_uneven_reads():
    def program(model, optimizer):
        with torch.no_grad():
            logits = [model(tokens(number)) for number in range(1 + 2 * rank())]
            model.load_state_dict(Lm(seed=4).state_dict())
            return [*logits, model(tokens(0))]

    assert_twins_agree(program)

    model, optimizer = build(shard_params=True)
    earlier = snapshot(model, optimizer)
    for param in (model.positions, model.blocks[0].up.weight) if rank() == 0 else ():
        with pytest.raises(fd.RankMismatchError, match="other ranks have gone on without that edit"):
            param.data.zero_()
    optimizer.wait_for_readers()
    assert_same_snapshots(snapshot(model, optimizer), earlier)


def test_an_edit_waits_for_slower_ranks_and_is_refused_if_they_skip_it(ranks):
    ranks.run(2, edit_after_uneven_reads)


def lone_read():
    model, optimizer = build(shard_params=True)
    twin, twin_optimizer = build(shard_grads=True)
    with (
        mock.patch.object(watchdog, "TICK_SECONDS", 0.05),
        mock.patch.object(exchange, "WARNING_SECONDS", 0.02),
    ):
        if rank() == 1:
            with (
                mock.patch.object(logging.getLogger(exchange.__name__), "warning") as warning,
                pytest.raises(
                    fd.RankMismatchError, match=r"'embedding.weight'.*dist.barrier.*gathered_params"
                ),
            ):
                model.state_dict()
            warning.assert_called_once()
        dist.barrier()
    assert train(model, optimizer, steps=1) == train(twin, twin_optimizer, steps=1)


def test_a_read_on_one_rank_while_the_others_wait_elsewhere_is_an_error_that_loses_nothing(ranks):
    ranks.run(2, lone_read)


def misuse():
    for options, message in [
        ({"keep_until_step": True}, "no meaning without shard_params"),
        ({"shard_params": 1}, "Pass True or False"),
        ({"shard_params": True, "overlap_grad_sync": False}, "shard_params=True needs"),
        ({"shard_params": True, "keep_for_backward": [3]}, "keep_for_backward has 3"),
        ({"shard_params": True, "keep_until_step": "blocks.9"}, "'blocks.9', which is none"),
    ]:
        with pytest.raises(fd.ConfigError, match=message):
            build(**options)
    with pytest.raises(fd.RankMismatchError, match="Keep the same weights"):
        build(shard_params=True, keep_until_step=f"blocks.{rank()}")

    model, optimizer = build(shard_params=True)
    with pytest.raises(fd.RankMismatchError, match="same weights to gathered_params"):
        optimizer.gathered_params(model.blocks[rank()]).__enter__()
    with pytest.raises(fd.UsageError, match="cannot work on a sharded weight"):
        dist.broadcast(model.positions.data, 0)
    with pytest.raises(fd.UsageError, match="cannot become"):
        model.positions.data = torch.ones(3)
    with (
        mock.patch.object(devices, "is_capturing", return_value=True),
        pytest.raises(fd.UsageError, match="CUDA graph cannot hold shard_params"),
    ):
        model(tokens(0))
    for name in ("positions", "blocks.0.up.weight"):
        model.state_dict()[name].zero_()
        with pytest.raises(fd.UsageError, match=f"entry of '{name}' was changed in place"):
            optimizer.step()
    (state := model.state_dict())["positions"].zero_()
    model.load_state_dict(state)
    optimizer.step()
    assert not model.positions.any()


def test_misuse_gets_an_error_that_names_the_fix(ranks):
    ranks.run(2, misuse)


def checkpoints(folder, recipe, precision):
    options = {"recipe": recipe, "precision": precision, "shard_grads": True}

    def partly_frozen(**own):
        def make(seed):
            model = Lm(seed)
            model.embedding.requires_grad_(False)
            return model

        return build(make=make, **options, **own)

    for saves_sharded in (True, False):
        model, optimizer = partly_frozen(shard_params=saves_sharded)
        train(model, optimizer, steps=1, micro_batches=1)
        with torch.no_grad():
            model.blocks[0].up.weight.mul_(0.7)
        pending = fd.save_checkpoint(folder, model, optimizer, background=saves_sharded)
        dicts = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        losses, expected = train(model, optimizer, steps=1, first=1), snapshot(model, optimizer)
        pending.wait()
        for from_dicts in (False, True):
            model, optimizer = partly_frozen(shard_params=not saves_sharded, seed=5)
            if from_dicts:
                model.load_state_dict(dicts[0])
                optimizer.load_state_dict(dicts[1])
            else:
                fd.load_checkpoint(folder, model, optimizer)
            assert train(model, optimizer, steps=1, first=1) == losses
            assert_same_snapshots(snapshot(model, optimizer), expected)


@pytest.mark.parametrize(
    ("recipe", "precision"),
    [
        ("mxfp8", "compact"),
        *(pytest.param(r, "full", marks=pytest.mark.slow) for r in ("delayed", "blockwise")),
        pytest.param(None, "balanced", marks=pytest.mark.slow),
    ],
)
def test_checkpoints_move_between_shard_grads_and_shard_params(ranks, tmp_path, recipe, precision):
    ranks.run(2, checkpoints, folder=tmp_path, recipe=recipe, precision=precision)
