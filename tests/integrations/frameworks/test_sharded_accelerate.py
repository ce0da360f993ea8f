"""Accelerate under `shard_params`, against the same program under `shard_grads`."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fp8_distopt as fd
from tests.integrations.frameworks import support
from tests.integrations.frameworks.support import GRADS, KEPT, PARAMS, launched
from tests.integrations.frameworks.test_accelerate import make_accelerator, train
from tests.optim.sharded.twins import Lm, loss_of, tokens

pytestmark = pytest.mark.integration


@launched
def follow_shard_grads(folder, settings, modes):
    expected = train(True, folder / "grads", options=GRADS, **settings)
    for options in modes:
        support.assert_identical(train(True, folder / "params", options=options, **settings), expected)
    for saved, options in (("grads", PARAMS), ("params", GRADS)):
        resumed = train(True, folder / "resumed", [1], folder / saved / "0", options=options, **settings)
        support.assert_identical(resumed, expected)


@pytest.mark.parametrize(
    ("settings", "modes"),
    [
        ({"fp8": True}, [PARAMS]),
        pytest.param({"precision": "bf16"}, [*KEPT, PARAMS], marks=pytest.mark.slow),
        pytest.param({"precision": "fp16", "fp8": True}, [PARAMS], marks=pytest.mark.slow),
    ],
    ids=["fp8", "bf16", "fp16"],
)
def test_training_and_resuming_are_bit_equal_to_shard_grads(ranks, tmp_path, settings, modes):
    ranks.run(2, follow_shard_grads, folder=tmp_path, settings=settings, modes=modes)


def prepared(options, **arguments):
    accelerator = make_accelerator(options=options, **arguments)
    model = fd.convert_to_fp8(Lm())
    model.head = torch.nn.Linear(*model.embedding.weight.shape[::-1], bias=False)
    model.head.weight = model.embedding.weight
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    accelerator.backward(loss_of(model.to(accelerator.device), 0))
    optimizer.step()
    optimizer.zero_grad()
    return accelerator, model, optimizer


@launched
def read_unevenly(folder):
    from safetensors.torch import load_file

    def run(name, options):
        accelerator, model, optimizer = prepared(options)
        results = []
        for call in ("gather", "gather_for_metrics", "reduce", "pad_across_processes"):
            with torch.no_grad():
                outputs = [model(tokens(number)).sum() for number in range(1 + dist.get_rank())]
            results.append(getattr(accelerator, call)(outputs[-1][None]))
        on_gpus = mock.patch.object(type(accelerator), "multi_device", True)  # or Accelerate skips the Join
        with on_gpus, accelerator.join_uneven_inputs([model], even_batches=False):
            for number in range(1 + dist.get_rank()):
                accelerator.backward(loss_of(model, number))
                optimizer.step()
                optimizer.zero_grad()
        for fewest in (0, 1):
            with on_gpus, accelerator.join_uneven_inputs([model], even_batches=False), torch.no_grad():
                results += [model(tokens(number)) for number in range(fewest + dist.get_rank())]
        with on_gpus, accelerator.join_uneven_inputs([model], even_batches=False):
            loss = loss_of(model, 0)
            if dist.get_rank() == 1:
                accelerator.backward(loss)
                optimizer.step()
                optimizer.param_groups[0]["lr"] = 0.5
        assert optimizer.param_groups[0]["lr"] == 0.5
        if accelerator.is_main_process:
            accelerator.save_model(model, folder / name)
        accelerator.wait_for_everyone()
        accelerator.save_state(folder / name / "state")
        accelerator.load_state(folder / name / "state")
        return results, model.state_dict(), load_file(folder / name / "model.safetensors")

    torch.testing.assert_close(run("params", PARAMS), run("grads", GRADS), rtol=0, atol=0)


def test_ranks_may_read_unevenly_before_the_accelerators_collectives(ranks, tmp_path):
    ranks.run(2, read_unevenly, folder=tmp_path)


@launched
def save_alone(folder):
    accelerator, model, _ = prepared(PARAMS, save_timeout=0.2)
    if accelerator.is_main_process:
        with pytest.raises(fd.RankMismatchError, match="must run on every rank"):
            accelerator.save_model(model, folder)
    dist.barrier()
    accelerator.wait_for_everyone()


def test_a_save_that_no_other_rank_serves_is_an_error(ranks, tmp_path):
    ranks.run(2, save_alone, folder=tmp_path)
