"""Checkpoints of models that torch and transformers have parallelized, trained on real batches."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fp8_distopt as fd
from fp8_distopt.checkpoint.export import export_tensors
from tests.checkpoint.parallel import mesh_of, whole
from tests.checkpoint.test_model_parallel import DELAYED
from tests.optim.parallel import pipelines
from tests.oracle import assert_same_bits

pytestmark = pytest.mark.slow
ADAM = {"lr": 1e-2, "eps": 1e-4}


def step(model, optimizer, loss_of, number, replicas):
    for replica in replicas:
        (loss_of(model, number, replica) / len(replicas)).backward()
    optimizer.step()
    optimizer.zero_grad()


def adam(model, **options):
    return fd.DistributedAdam(model.parameters(), **ADAM, model=model, kernels="torch", **options)


def resume_whole(folder, model, fresh, loss_of, reference):
    """Two steps in parallel and one on whole models follow three of AdamW."""
    optimizer, theirs = adam(model), torch.optim.AdamW(reference.parameters(), **ADAM)
    for number in range(3):
        step(reference, theirs, loss_of, number, range(dist.get_world_size() // 2))
    for number in range(2):
        step(model, optimizer, loss_of, number, [dist.get_rank() // 2])
    fd.save_checkpoint(folder, model, optimizer)
    expected = {name: whole(param.detach()) for name, param in model.named_parameters(remove_duplicate=False)}
    torch.testing.assert_close(export_tensors(folder, "fp32")[0], expected, rtol=0, atol=0)
    fd.load_checkpoint(folder, fresh, optimizer := adam(fresh))
    step(fresh, optimizer, loss_of, 2, [dist.get_rank() // 2])
    torch.testing.assert_close(fresh.state_dict(), reference.state_dict(), rtol=0, atol=2e-4)


def block_loss(model, number, replica):
    x, target = pipelines.batch(number, replica)
    return (model(x) - target).square().mean()


def in_parallel(recipe=None):
    model = pipelines.whole_model(blocks=1)
    plan = {"0.up": ColwiseParallel(), "0.down": RowwiseParallel()}
    parallelize_module(model, mesh_of(tp=2)["tp"], plan)
    return fd.convert_to_fp8(model, recipe) if recipe else model


def parallelized_module(folder):
    resume_whole(
        folder, in_parallel(), pipelines.whole_model(blocks=1), block_loss, pipelines.whole_model(blocks=1)
    )

    unbroken, resumed = (
        (model, adam(model, precision="compact")) for model in map(in_parallel, [DELAYED] * 2)
    )
    for number in range(4):
        if number == 2:
            fd.save_checkpoint(folder, *unbroken)
            fd.load_checkpoint(folder, *resumed)
        for run in [unbroken, resumed] if number >= 2 else [unbroken]:
            step(*run, block_loss, number, [dist.get_rank() // 2])
    assert_same_bits(*(block_loss(model, 9, 0) for model, _ in (resumed, unbroken)))
    torch.testing.assert_close(
        *(o.full_state_dict()["state"] for _, o in (resumed, unbroken)), rtol=0, atol=0
    )


def test_parallelize_module_resumes_whole_and_bit_for_bit(ranks, tmp_path):
    ranks.run(4, parallelized_module, folder=tmp_path)


def tp_plan(folder):
    from transformers import DistributedConfig, Phi3Config, Phi3ForCausalLM

    def loss_of(model, number, _replica):
        tokens = torch.randint(50, (2, 8), generator=torch.Generator().manual_seed(number))
        return model(tokens, labels=tokens).loss

    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    config = Phi3Config(num_attention_heads=2, pad_token_id=0, eos_token_id=1, **sizes)
    reference = Phi3ForCausalLM(config)
    reference.save_pretrained(folder / "start")
    dist.barrier()
    model = Phi3ForCausalLM.from_pretrained(folder / "start", distributed_config=DistributedConfig(tp_size=2))
    resume_whole(folder / "c", model.train(), Phi3ForCausalLM(copy.copy(config)), loss_of, reference)


def test_a_tp_plan_of_transformers_resumes_whole(ranks, tmp_path):
    ranks.run(2, tp_plan, folder=tmp_path)


def schedules(folder):
    reference = pipelines.whole_model()
    theirs = torch.optim.AdamW(reference.parameters(), **ADAM)
    for number, name in enumerate(["1F1B", "Interleaved1F1B", "ZBVZeroBubble"]):
        pipeline = pipelines.Pipeline(name, pipelines.whole_model())
        optimizer = pipeline.optimizer(max_grad_norm=None)
        if number:
            fd.load_checkpoint(folder, pipeline.stages, optimizer)
        pipeline.run(number)
        optimizer.step()
        fd.save_checkpoint(folder, pipeline.stages, optimizer)
        step(reference, theirs, block_loss, number, range(2))
    fd.load_checkpoint(folder, model := pipelines.whole_model(), optimizer := adam(model))
    step(model, optimizer, block_loss, 3, [dist.get_rank() // 2])
    step(reference, theirs, block_loss, 3, range(2))
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=2e-4)


def test_a_run_moves_between_schedules_and_to_one_stage(ranks, tmp_path):
    ranks.run(4, schedules, folder=tmp_path)
