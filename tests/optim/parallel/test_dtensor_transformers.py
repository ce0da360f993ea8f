"""transformers' `tp_plan`. Qwen3 has DTensors, plain parameters, and plain ones with partial gradients."""

from fnmatch import fnmatch

import pytest
import torch
import torch.distributed as dist

import fp8_distopt as fd
from fp8_distopt.runtime.dtensors import is_dtensor, local_tensor
from tests.optim.parallel.dtensor_models import ADAM, assert_follows, batch, full, mesh_of

pytestmark = pytest.mark.slow


def qwen(**sizes):
    from transformers import Qwen3Config, Qwen3ForCausalLM

    torch.manual_seed(0)
    sizes |= {"vocab_size": 51, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    return Qwen3ForCausalLM(Qwen3Config(num_attention_heads=4, num_key_value_heads=2, head_dim=32, **sizes))


def follow(model, whole, own, ranks, **options):
    optimizer = fd.DistributedAdam(model.parameters(), **ADAM, model=model, kernels="torch", **options)
    reference = torch.optim.AdamW(whole.parameters(), **ADAM)
    for step in range(2):
        for part in (2 * step, 2 * step + 1):
            model(tokens := batch(part, own), labels=tokens).loss.backward()
            for rank in range(ranks):
                (whole(tokens := batch(part, rank), labels=tokens).loss / ranks).backward()
        norms = [full(torch.nn.utils.clip_grad_norm_(each.parameters(), 0.5)) for each in (model, whole)]
        torch.testing.assert_close(*norms)
        for each in (optimizer, reference):
            each.step()
            each.zero_grad()
        torch.testing.assert_close(optimizer.grad_norm, torch.tensor(0.5))
    assert_follows(model, whole)
    optimizer.check_replicas()
    with torch.no_grad():  # which takes another path, on the local tensors
        torch.testing.assert_close(model(tokens).logits, whole(tokens).logits, atol=1e-4, rtol=0)


def check_from_pretrained(folder):
    from transformers import DistributedConfig, Qwen3ForCausalLM

    whole = qwen()
    whole.save_pretrained(folder)
    dist.barrier()

    def load():
        return Qwen3ForCausalLM.from_pretrained(
            folder, distributed_config=DistributedConfig(tp_size=2)
        ).train()

    model = load()
    assert {is_dtensor(param) for param in model.parameters()} == {False, True}
    follow(model, whole, 0, 1)

    model, whole = (fd.convert_to_fp8(each, "mxfp8") for each in (load(), qwen()))
    assert sum(isinstance(local_tensor(param), fd.Fp8Weight) for param in model.parameters()) == 7
    tokens = batch(0, 0)
    with torch.no_grad():
        torch.testing.assert_close(model(tokens).logits, whole(tokens).logits)
    optimizer = fd.DistributedAdam(model.parameters(), model=model, kernels="torch")
    for each in (model, whole):
        each(tokens, labels=tokens).loss.backward()
    optimizer.step()
    norm = torch.nn.utils.get_total_norm([param.grad for param in whole.parameters()])
    torch.testing.assert_close(optimizer.grad_norm, norm, atol=0, rtol=1e-3)


def test_a_model_that_from_pretrained_has_sharded_follows_one_process(ranks, tmp_path):
    ranks.run(2, check_from_pretrained, folder=str(tmp_path))


def check_with_data_parallelism():
    from transformers.distributed.tensor_parallel import apply_tensor_parallelism

    mesh = mesh_of(dp=2, tp=2)
    for shard_params in (False, True):
        model = qwen()
        plan = {
            name: style
            for name, _ in (*model.named_parameters(), *model.named_modules())
            for rule, style in model.tp_plan.items()
            if fnmatch(name, rule) or fnmatch(name, f"{rule}.*")
        }
        apply_tensor_parallelism(model, mesh["tp"], plan)
        options = {"process_group": mesh["dp"].get_group(), "shard_params": shard_params}
        follow(model, qwen(), mesh["dp"].get_local_rank(), 2, **options)


def test_its_plan_combines_with_data_parallelism(ranks):
    ranks.run(4, check_with_data_parallelism)
