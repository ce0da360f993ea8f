"""Muon under each framework, against the stock framework with `torch.optim.Muon` and `AdamW`."""

import functools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR

import fp8_distopt as fd
from tests.integrations.frameworks import support, test_lightning, test_trainer
from tests.integrations.frameworks.support import ADAMW, CLIP, OPTIONS, launched
from tests.integrations.frameworks.test_accelerate import make_accelerator

pytestmark = pytest.mark.integration

MUON = {"lr": 2e-2, "momentum": 0.8, "weight_decay": 0.1, "adjust_lr_fn": "match_rms_adamw"}
FP32 = {"ns_dtype": torch.float32}
TOLERANCE = 2e-3  # Newton-Schulz amplifies rounding


def in_fp32(function):
    """Turn the cast of torch's Muon to BF16 into a copy, so that the comparison can be tight."""

    @functools.wraps(function)
    def wrapper(**arguments):
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
            return function(**arguments)

    return launched(wrapper)


def make_optimizers(kind, model, layers):
    """Return torch's two optimizers, or one `DistributedMuon` with the same settings, and schedulers."""
    matrices, vectors = ([p for p in layers.parameters() if p.dim() == dim] for dim in (2, 1))
    if kind == "pair":
        muon = torch.optim.Muon([{"params": [matrix]} for matrix in matrices], **MUON)
        adamw = torch.optim.AdamW(vectors, **ADAMW, weight_decay=0.1)
        return [muon, adamw], [LambdaLR(muon, [lambda step: 0.9**step] * 2), ExponentialLR(adamw, 0.9)]
    own = fd.DistributedMuon(layers.parameters(), **MUON, model=model, **OPTIONS, **FP32)
    own.param_groups[1].update(ADAMW)
    return [own], [ExponentialLR(own, 0.9)]


def assert_same_weights(ours, stock):
    assert min(stock["norms"]) > CLIP, "the clipping must be active"
    assert ours["norms"] == pytest.approx(stock["norms"][-len(ours["norms"]) :], rel=TOLERANCE)
    torch.testing.assert_close(ours["weights"], stock["weights"], rtol=0, atol=TOLERANCE / 10)


def train_with_accelerate(ours, folder, resume=None, kind="pair", fp8=False):
    accelerator = make_accelerator(ours and kind == "pair", FP32, gradient_accumulation_steps=2)
    if kind == "own":
        from fp8_distopt.integrations.accelerate import Accelerator

        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = support.make_layers(seed=dist.get_rank() + 10 * bool(resume))
    if fp8:
        fd.convert_to_fp8(model)
    optimizers, schedulers = make_optimizers(kind, model, model)
    model, loader, *prepared = accelerator.prepare(model, support.make_loader(), *optimizers, *schedulers)
    assert isinstance(optimizers[0], fd.DistributedMuon) == ours
    if resume:
        accelerator.load_state(resume)
    norms = []
    for epoch in [1] if resume else [0, 1]:
        for x, y in loader:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.mse_loss(model(x), y))
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(model.parameters(), CLIP).item())
                for each in prepared:
                    each.step()
                for optimizer in prepared[: len(optimizers)]:
                    optimizer.zero_grad()
        accelerator.save_state(folder / str(epoch))
    accelerator.wait_for_everyone()
    state = torch.load(folder / "1" / "optimizer.bin", weights_only=True)
    return {"norms": norms, "weights": accelerator.get_state_dict(model), "optimizer": state}


@in_fp32
def follow_stock_accelerate(folder):
    train = train_with_accelerate
    stock = train(False, folder / "stock")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # of a confused scheduler
        pair, own = (train(True, folder / kind, kind=kind) for kind in ("pair", "own"))
    support.assert_same_run(pair, stock, TOLERANCE)
    support.assert_same_run(train(True, folder / "switched", folder / "stock" / "0"), stock, TOLERANCE)
    support.assert_same_run(train(False, folder / "back", folder / "pair" / "0"), stock, TOLERANCE)
    assert_same_weights(own, stock)
    for kind in ("pair", "own"):
        whole = train(True, folder / "fp8", kind=kind, fp8=True)
        support.assert_identical(train(True, folder / "resumed", folder / "fp8" / "0", kind, fp8=True), whole)


def test_accelerate_follows_torchs_pair_across_resumes(ranks, tmp_path):
    ranks.run(2, follow_stock_accelerate, folder=tmp_path)


@launched
def convert_after_a_step():
    model = nn.Sequential(nn.Embedding(8, 16), nn.Linear(16, 16, bias=False), nn.Embedding(4, 4))
    optimizer = torch.optim.Muon(model[:2].parameters(), **MUON)
    model[:2](torch.arange(8)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    momenta = {param: state["momentum_buffer"].clone() for param, state in optimizer.state.items()}
    make_accelerator().prepare(model, optimizer)
    # As in torch, even an embedding gets Muon.
    for param, momentum in momenta.items():
        assert torch.equal(optimizer.full_state(param)["momentum_buffer"], momentum)
    optimizer.add_param_group({"params": model[2].weight})
    assert [group["algorithm"] for group in optimizer.param_groups] == ["muon", "muon"]
    with pytest.raises(fd.ConfigError, match="DistributedMuon already"):
        make_accelerator().prepare(fd.DistributedMuon(nn.Linear(4, 4, bias=False).parameters()))


def test_a_converted_muon_keeps_its_momentum_and_its_groups(ranks):
    ranks.run(2, convert_after_a_step)


def train_with_lightning(ours, folder, resume=None, kind="pair"):
    """Lightning allows two optimizers only with manual optimization."""
    import lightning

    from fp8_distopt.integrations.lightning import DistributedAdamStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers, self.norms = support.make_layers(dist.get_rank() + 10 * bool(resume)), []
            self.automatic_optimization = kind == "own"

        def training_step(self, batch):
            loss = nn.functional.mse_loss(self.layers(batch[0]), batch[1])
            if self.automatic_optimization:
                return loss
            self.manual_backward(loss)
            self.norms.append(nn.utils.clip_grad_norm_(self.parameters(), CLIP).item())
            for optimizer, scheduler in zip(self.optimizers(), self.lr_schedulers(), strict=True):
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()

        def on_before_optimizer_step(self, optimizer):
            if self.automatic_optimization:
                self.norms.append(float(nn.utils.get_total_norm([p.grad for p in self.parameters()])))

        def configure_optimizers(self):
            optimizers, schedulers = make_optimizers(kind, self, self.layers)
            interval = {"interval": "step"} if self.automatic_optimization else {}
            return optimizers, [{"scheduler": scheduler, **interval} for scheduler in schedulers]

    settings = {"accumulate_grad_batches": 1, "gradient_clip_val": CLIP if kind == "own" else None}
    with mock.patch.dict(OPTIONS, FP32 if kind == "pair" else {}, clear=kind == "own"):
        trainer = test_lightning.make_trainer(ours, folder, **settings)
    assert isinstance(trainer.strategy, DistributedAdamStrategy) == ours
    trainer.fit(module := Module(), support.make_loader(48), ckpt_path=resume)
    dist.barrier()
    state = torch.load(folder / "epoch=1.ckpt", weights_only=True)["optimizer_states"][0]
    return {"norms": module.norms, "weights": module.state_dict(), "optimizer": state}


@in_fp32
def follow_stock_lightning(folder):
    train = train_with_lightning
    stock = train(False, folder / "stock")
    for kind in ("pair", "own"):
        assert_same_weights(whole := train(True, folder / kind, kind=kind), stock)
        resumed = train(True, folder / f"{kind}-resumed", folder / kind / "epoch=0.ckpt", kind)
        support.assert_identical(resumed, whole)


def test_lightning_follows_torchs_pair_and_resumes(ranks, tmp_path):
    ranks.run(2, follow_stock_lightning, folder=tmp_path)


class TorchPair(torch.optim.Optimizer):
    """torch's Muon and AdamW as the one optimizer that the stock Trainer takes, for GPT-2."""

    def __init__(self, groups):
        decayed, vectors = (group["params"] for group in groups)
        embeddings, hidden = decayed[:2], decayed[2:]
        groups = [{"params": embeddings, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
        self.both = (
            torch.optim.Muon(hidden, 1e-2, 0.1, 0.8),
            torch.optim.AdamW(groups, 1e-2, (0.9, 0.95), 1e-4),
        )
        super().__init__([group for optimizer in self.both for group in optimizer.param_groups], {})

    def step(self, closure=None):
        for optimizer in self.both:
            for group in optimizer.param_groups:
                group["lr"] = self.param_groups[0]["lr"]  # Accelerate has replaced the groups with copies
            optimizer.step()


@in_fp32
def follow_the_stock_trainer(folder):
    train = functools.partial(test_trainer.train, max_steps=4, save_steps=2, gradient_accumulation_steps=2)
    stock = train(False, folder / "stock", keywords={"optimizer_cls_and_kwargs": (TorchPair, {})})
    asked = {"optimizer_cls_and_kwargs": (fd.DistributedMuon, {"momentum": 0.8})}
    ours = train(True, folder / "ours", options=FP32, keywords=asked)
    assert_same_weights(ours, stock)
    resumed = train(True, folder / "resumed", folder / "ours" / "checkpoint-2", options=FP32, keywords=asked)
    support.assert_identical(resumed, ours)

    trainer = test_trainer.make_trainer(True, folder, options={"precision": "compact"}, keywords=asked)
    assert {group["precision"] for group in trainer.create_optimizer().param_groups} == {"compact"}
    asked = {"optimizer_cls_and_kwargs": (fd.DistributedMuon, {"betas": (0.8, 0.9), "weight_decay": 0.3})}
    groups = test_trainer.make_trainer(True, folder, keywords=asked).create_optimizer().param_groups
    found = [(group.get("betas"), group["weight_decay"]) for group in groups]
    assert found == [(None, 0.3), ((0.8, 0.9), 0.3), ((0.8, 0.9), 0)]


def test_the_trainer_builds_muon_from_its_arguments_and_resumes(ranks, tmp_path):
    ranks.run(2, follow_the_stock_trainer, folder=tmp_path)
