"""Every way to save a run, each as one function that either writes its fixture or resumes from it.

A function takes the fixture's folder and `writing`, and runs on two ranks. When writing, it trains and
saves. Otherwise it builds a run with another seed and learning rate, and loads. Both then return a digest of
each tensor of the state, and the losses of the next steps.
"""

import hashlib

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.utils.data import DataLoader, TensorDataset

import fp8_distopt as fd
from tests.integrations.frameworks.support import launched
from tests.oracle import rank

SAVED_AT, LAST = 3, 6
OPTIONS = {"kernels": "torch", "bucket_cap_mb": 0.001}
RECIPE_OF = {"full": fd.DelayedScaling(history=4), "balanced": "blockwise", "compact": "mxfp8"}


class Small(nn.Module):
    def __init__(self, writing, recipe=RECIPE_OF["full"]):
        super().__init__()
        torch.manual_seed(writing)
        self.fp8, self.bf16, self.fp32 = nn.Linear(16, 32), nn.Linear(32, 5).bfloat16(), nn.Linear(5, 3)
        fd.convert_to_fp8(self, recipe)

    def forward(self, x):
        y = self.fp32(self.bf16(self.fp8(x).bfloat16()).float())
        return {"loss": (y - x[:, :3]).square().mean()}


def inputs():
    return torch.randn(16 * LAST, 16, generator=torch.Generator().manual_seed(0))


def batch(step):
    return inputs().view(LAST, 2, 8, 16)[step, rank()]


def adamw_arguments(model, writing):
    matrices, vectors = ([p for p in model.parameters() if p.dim() == dim] for dim in (2, 1))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    return {"params": groups, "lr": 0.02 if writing else 1e-4, "betas": (0.8, 0.9 if writing else 0.999)}


def digests(named_parameters, optimizer):
    tensors = {}
    for name, param in named_parameters:
        parts = optimizer.full_state(param)
        if isinstance(param, fd.Fp8Weight):
            parts |= {"codes": param.codes, "scale": param.scale, "delayed_scales": param.delayed_scales}
        else:
            parts["weight"] = param
        tensors[name] = " ".join(f"{key}={_digest(part)}" for key, part in parts.items() if part is not None)
    return tensors


def _digest(tensor):
    return hashlib.sha256(tensor.detach().reshape(-1).clone().view(torch.uint8).numpy()).hexdigest()[:8]


def train(model, optimizer, steps):
    losses = []
    for step in steps:
        optimizer.zero_grad()
        (loss := model(batch(step))["loss"]).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def through_a_file(path, writing, model, optimizer, state_dict):
    """Rank 0 writes the file, unless each rank has a path of its own."""
    if writing:
        train(model, optimizer, range(SAVED_AT))
        state = state_dict()
        if rank() == 0 or f"rank-{rank()}" in path.name:
            torch.save(state, path)
    else:
        optimizer.load_state_dict(torch.load(path, weights_only=True))  # which sets the weights too
    state = digests(model.named_parameters(), optimizer)
    return {"state": state, "losses": train(model, optimizer, range(SAVED_AT, LAST))}


def state_dict(folder, writing, preset, whole):
    model = Small(writing, RECIPE_OF[preset])
    optimizer = fd.DistributedAdam(
        **adamw_arguments(model, writing), model=model, precision=preset, **OPTIONS
    )
    if whole:
        return through_a_file(folder / "state.pt", writing, model, optimizer, optimizer.full_state_dict)
    return through_a_file(folder / f"rank-{rank()}.pt", writing, model, optimizer, optimizer.state_dict)


def dcp_folder(folder, writing):
    """Through `torch.distributed.checkpoint`: once with its helpers, and once with the optimizer itself."""
    model = Small(writing)
    optimizer = fd.DistributedAdam(
        **adamw_arguments(model, writing), model=model, precision="compact", **OPTIONS
    )
    if writing:
        train(model, optimizer, range(SAVED_AT))
        dcp.save({"helpers": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=folder / "helpers")
        dcp.save({"optimizer": optimizer}, checkpoint_id=folder / "optimizer")
    else:
        loaded = {"helpers": get_optimizer_state_dict(model, optimizer)}
        dcp.load(loaded, checkpoint_id=folder / "helpers")
        set_optimizer_state_dict(model, optimizer, loaded["helpers"])
        through_the_helpers = digests(model.named_parameters(), optimizer)
        for options in (StateDictOptions(cpu_offload=True), StateDictOptions(full_state_dict=True)):
            train(model, optimizer, range(1))
            loaded = {"helpers": get_optimizer_state_dict(model, optimizer, options=options)}
            dcp.load(loaded, checkpoint_id=folder / "helpers")
            set_optimizer_state_dict(model, optimizer, loaded["helpers"], options=options)
            assert digests(model.named_parameters(), optimizer) == through_the_helpers
        train(model, optimizer, range(1))
        dcp.load({"optimizer": optimizer}, checkpoint_id=folder / "optimizer")
        assert digests(model.named_parameters(), optimizer) == through_the_helpers
    state = digests(model.named_parameters(), optimizer)
    return {"state": state, "losses": train(model, optimizer, range(SAVED_AT, LAST))}


def apex(folder, writing):
    from fp8_distopt.integrations.apex import DistributedFusedAdam

    model = Small(writing)
    remainders = {"param_sync_dtype": torch.bfloat16, "store_params": False, "store_param_remainders": True}
    optimizer = DistributedFusedAdam(**adamw_arguments(model, writing), **remainders, **OPTIONS)
    return through_a_file(folder / "state.pt", writing, model, optimizer, optimizer.state_dict)


def nemo(folder, writing):
    """Through `sharded_state_dict` and megatron-core's distributed checkpoints."""
    from megatron.core import dist_checkpointing
    from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint

    from fp8_distopt.integrations.nemo import MegatronDistributedFusedAdam
    from tests.integrations.megatron import jobs

    with jobs.parallel():
        model = Small(writing, "current")
        arguments = adamw_arguments(model, writing) | OPTIONS
        optimizer = MegatronDistributedFusedAdam(**arguments, contiguous_grad_buffer=True)
        train(model, optimizer, range(SAVED_AT * writing))
        weights = make_sharded_tensors_for_checkpoint(model.state_dict(keep_vars=True), "")
        sharded = {"optimizer": optimizer.sharded_state_dict(weights)}
        if writing:
            with jobs._writing_from_threads():
                dist_checkpointing.save(sharded, str(folder))
        else:
            optimizer.load_state_dict(dist_checkpointing.load(sharded, str(folder))["optimizer"])
        state = digests(model.named_parameters(), optimizer)
        return {"state": state, "losses": train(model, optimizer, range(SAVED_AT, LAST))}


def megatron(folder, writing):
    from tests.integrations.megatron import jobs

    shape = {"num_layers": 1, "hidden_size": 16, "ffn_hidden_size": 16, "num_attention_heads": 2}
    with jobs.parallel():
        job = jobs.Job(
            "ours", shape | {"add_bias_linear": False}, fp8={"recipe": RECIPE_OF["full"]}, seed=writing
        )
        if writing:
            job.train(SAVED_AT)
            job.save(folder)
        else:
            job.load(folder)
        state = digests(job.named_parameters(), job.optimizer)
        return {"state": state, "losses": [loss for loss, *_ in job.train(LAST - SAVED_AT)]}


@launched
def accelerate(folder, writing):
    from fp8_distopt.integrations.accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, optimizer_options=OPTIONS), Small(writing)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(**adamw_arguments(model, writing)))
    if writing:
        train(model, optimizer, range(SAVED_AT))
        accelerator.save_state(folder)
    else:
        accelerator.load_state(folder)
    state = digests(model.named_parameters(), optimizer.optimizer)
    return {"state": state, "losses": train(model, optimizer, range(SAVED_AT, LAST))}


@launched
def trainer(folder, writing):
    import transformers

    from fp8_distopt.integrations.transformers import Trainer

    class Observer(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **_):
            if state.global_step == SAVED_AT:
                result["state"] = digests(model.named_parameters(), optimizer.optimizer)

        def on_step_end(self, args, state, control, **_):
            control.should_save = writing and state.global_step == SAVED_AT

    result, model = {}, Small(writing)
    settings = {"max_steps": LAST, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(str(folder), learning_rate=0.02, use_cpu=True, **settings)
    rows = [{"x": row} for row in inputs()]
    runner = Trainer(model, arguments, train_dataset=rows, callbacks=[Observer], optimizer_options=OPTIONS)
    runner.train(None if writing else str(folder / f"checkpoint-{SAVED_AT}"))
    return result | {"losses": [log["loss"] for log in runner.state.log_history if "loss" in log][SAVED_AT:]}


@launched
def lightning(folder, writing):
    import lightning

    from fp8_distopt.integrations.lightning import DistributedAdamStrategy

    class Module(lightning.LightningModule):
        def on_train_epoch_start(self):
            if self.current_epoch == SAVED_AT:
                result["state"] = digests(self.named_parameters(), self.trainer.optimizers[0])

        def training_step(self, _):
            loss = self.small(batch(self.current_epoch))["loss"]
            result["losses"] += [loss.item()] * (self.current_epoch >= SAVED_AT)
            return loss

        def on_train_epoch_end(self):
            if writing and self.current_epoch == SAVED_AT - 1:
                self.trainer.save_checkpoint(folder / "saved.ckpt")

        def configure_optimizers(self):
            return torch.optim.AdamW(**adamw_arguments(self, writing))

    result, module = {"losses": []}, Module()
    module.small = Small(writing)
    strategy = DistributedAdamStrategy(optimizer_options=OPTIONS)
    runner = lightning.Trainer(
        accelerator="cpu", devices=dist.get_world_size(), strategy=strategy, max_epochs=LAST, barebones=True
    )
    one_step = DataLoader(TensorDataset(torch.zeros(2)))
    runner.fit(module, one_step, ckpt_path=None if writing else folder / "saved.ckpt")
    return result


SAVES = {
    f"{'full-' * whole}state-dict-{preset}": (state_dict, {"preset": preset, "whole": whole})
    for whole in (False, True)
    for preset in RECIPE_OF
}
SAVES |= {save.__name__: (save, {}) for save in (apex, accelerate, trainer, lightning, nemo, megatron)}
SAVES["dcp"] = (dcp_folder, {})
