import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fp8_distopt as fd
from tests.integrations.frameworks import support
from tests.integrations.frameworks.support import ADAMW, CLIP, OPTIONS, launched

pytestmark = pytest.mark.integration


def make_module(ours, seed=0, manual=False, overflow=False):
    import lightning  # slow, and only the ranks need it

    from fp8_distopt.integrations import lightning as adapter

    grad_norm = adapter.grad_norm if ours else lightning.pytorch.utilities.grad_norm

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers, self.automatic_optimization = support.make_layers(seed + dist.get_rank()), not manual
            self.idle = nn.Parameter(torch.rand(3, 1, 1))  # in no optimizer, and different on each rank
            self.norms, self.losses = [], []

        def training_step(self, batch, number):
            assert isinstance(self.trainer.model, nn.parallel.DistributedDataParallel) != ours
            loss = nn.functional.mse_loss(self.layers(batch[0]), batch[1])
            self.losses.append(loss.item())
            if not manual:
                return loss * 1e30 if overflow and (self.global_step, self.global_rank) == (1, 1) else loss
            optimizer = self.optimizers()
            self.manual_backward(loss)
            self.norms.append(grad_norm(self, 2))
            self.clip_gradients(optimizer, CLIP, "norm")
            optimizer.step()
            optimizer.zero_grad()

        def validation_step(self, batch):
            self.log("loss", nn.functional.mse_loss(self.layers(batch[0]), batch[1]), sync_dist=True)

        def on_before_optimizer_step(self, optimizer):
            if not manual and (norms := grad_norm(self, 2))["grad_2.0_norm_total"].isfinite():
                self.norms.append(norms)
                self.log_dict(norms)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(support.make_groups(self), **ADAMW)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    return Module()


def make_trainer(ours, folder, options=None, strategy=None, **arguments):
    import lightning

    from fp8_distopt.integrations.lightning import DistributedAdamStrategy

    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    settings = {"max_epochs": 2, "accumulate_grad_batches": 2, "gradient_clip_val": CLIP, "callbacks": saver}
    settings |= {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    settings |= {"default_root_dir": folder}
    return lightning.Trainer(
        accelerator=support.device_type(),
        devices=support.ranks_per_node(),
        num_nodes=dist.get_world_size() // support.ranks_per_node(),
        strategy=DistributedAdamStrategy(optimizer_options=OPTIONS | (options or {}), **strategy or {})
        if ours
        else "ddp_find_unused_parameters_true",
        **settings | arguments,
    )


def train(ours, folder, resume=None, fp8=False, manual=False, overflow=False, **arguments):
    module = make_module(ours, 10 * bool(resume), manual, overflow)
    if fp8:
        fd.convert_to_fp8(module)
    trainer = make_trainer(ours, folder, **arguments)
    trainer.fit(module, support.make_loader(), support.make_loader(16), ckpt_path=resume)
    trainer.save_checkpoint(folder / "end.ckpt")
    return {
        "norms": [float(norms["grad_2.0_norm_total"]) for norms in module.norms],
        "every norm": module.norms,
        "losses": module.losses,
        "weights": module.state_dict(),
        "optimizer": torch.load(folder / "end.ckpt", weights_only=True)["optimizer_states"][0],
        "validation": trainer.validate(module, support.make_loader(16), verbose=False)[0]["loss"],
        "trainer": trainer,
    }


@launched
def follow_adamw(folder):
    stock = train(False, folder / "stock")
    with support.counted_reductions() as reductions:
        ours = train(True, folder / "ours")
    assert reductions() == len(ours["norms"]) == 6
    support.assert_same_run(ours, stock)
    torch.testing.assert_close(ours["every norm"], stock["every norm"], rtol=1e-4, atol=0)
    assert ours["validation"] == pytest.approx(stock["validation"], rel=1e-4)
    support.assert_resumes(train, folder, "epoch=0.ckpt", ours, stock)


def test_matches_ddp_across_resumes_and_world_sizes(ranks, tmp_path):
    ranks.run(2, follow_adamw, folder=tmp_path)
    ranks.run(1, support.resume_alone, train=train, folder=tmp_path, saved="epoch=0.ckpt")


@launched
def follow_with(folder, case):
    from lightning.pytorch.plugins import MixedPrecision

    runs = []
    for ours in (True, False):
        scaler = torch.amp.GradScaler(device := support.device_type(), init_scale=2.0**10)
        arguments = {
            "bf16": {"precision": "bf16-mixed"},
            # Lightning makes a scaler only on an accelerator.
            "fp16": {"plugins": MixedPrecision("16-mixed", device, scaler), "overflow": True},
            "manual": {"manual": True, "accumulate_grad_batches": 1, "gradient_clip_val": None},
            "by value": {"gradient_clip_algorithm": "value", "gradient_clip_val": 0.01},
        }[case]
        runs.append(train(ours, folder / str(ours), **arguments))
        if case == "fp16":
            assert (scaler.get_scale(), len(runs[-1]["norms"])) == (2.0**9, 5)
    support.assert_same_run(*runs, tolerance=1e-2 if case in ("bf16", "fp16") else 1e-4)


@pytest.mark.parametrize("case", ["bf16", "fp16", "manual", "by value"])
def test_other_settings_follow_ddp(ranks, tmp_path, case):
    ranks.run(2, follow_with, folder=tmp_path, case=case)


@launched
def learn_in_fp8(folder):
    import lightning

    settings = {"fp8": True, "options": {"precision": "compact"}, "precision": "bf16-true", "max_epochs": 8}
    # On an accelerator, that would take the weights out of their buckets.
    with mock.patch.object(lightning.LightningModule, "cpu", side_effect=AssertionError("moved")):
        whole = train(True, folder / "whole", **settings)
    assert sum(whole["losses"][-5:]) < sum(whole["losses"][:5]) / 2
    support.assert_identical(
        train(True, folder / "resumed", folder / "whole" / "epoch=5.ckpt", **settings), whole
    )

    fresh, trainer = (
        fd.convert_to_fp8(make_module(True, 20)),
        make_trainer(True, folder, precision="bf16-true"),
    )
    (result,) = trainer.validate(fresh, support.make_loader(16), folder / "whole" / "end.ckpt", verbose=False)
    assert result["loss"] == whole["validation"]


@pytest.mark.slow
def test_an_fp8_model_learns_resumes_and_validates(ranks, tmp_path):
    ranks.run(2, learn_in_fp8, folder=tmp_path)


@launched
def fit_twice(folder):
    runs = []
    for ours in (True, False):
        module = make_module(ours)
        for number in range(2):
            trainer = make_trainer(ours, folder / f"{ours}-{number}", max_epochs=1)
            trainer.fit(module, support.make_loader(32))
        runs.append(module.state_dict())
    torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-5)


def test_a_second_fit_starts_a_new_optimizer_from_the_trained_weights(ranks, tmp_path):
    ranks.run(2, fit_twice, folder=tmp_path)


@launched
def clip_by_hand_with_a_scaler(folder):
    from lightning.pytorch.plugins import MixedPrecision

    manual = {"manual": True, "accumulate_grad_batches": 1, "gradient_clip_val": None}
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**10))
    runs = train(True, folder / "ours", plugins=plugin, **manual), train(False, folder / "stock", **manual)
    support.assert_same_run(*runs, tolerance=1e-2)


def test_manual_clipping_refers_to_the_unscaled_gradients(ranks, tmp_path):
    ranks.run(1, clip_by_hand_with_a_scaler, folder=tmp_path)


@launched
def save_slowly(folder):
    trainer = make_trainer(True, folder, callbacks=[], enable_checkpointing=False, max_epochs=1)
    trainer.fit(make_module(True), support.make_loader(16))
    with support.slow_saves():
        trainer.save_checkpoint(folder / "slow.ckpt")
    assert torch.load(folder / "slow.ckpt")["optimizer_states"][0]["state"]


@pytest.mark.slow
def test_a_write_that_outlasts_the_timeout_is_waited_for(ranks, tmp_path):
    ranks.run(2, save_slowly, folder=tmp_path)


@launched
def refuse(folder):
    from fp8_distopt.integrations.lightning import DistributedAdamStrategy, grad_norm

    with pytest.raises(fd.ConfigError, match="ddp_comm_hook="):
        DistributedAdamStrategy(ddp_comm_hook=print)
    module = make_module(True)
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters())
    with pytest.raises(fd.ConfigError, match="SGD"):
        make_trainer(True, folder).fit(module, support.make_loader())

    module = make_module(True)
    trainer = make_trainer(
        True, folder, strategy={"save_timeout": 0.2}, callbacks=[], enable_checkpointing=False
    )
    trainer.fit(module, support.make_loader(16))
    with pytest.raises(fd.ConfigError, match="norm_type=-1"):
        grad_norm(module, -1)
    if trainer.is_global_zero:
        with pytest.raises(fd.UsageError, match=r"save_checkpoint\(\), but 1 of the other ranks"):
            trainer.save_checkpoint(folder / "alone.ckpt")
    dist.barrier()


def test_unsupported_uses_are_rejected_by_name(ranks, tmp_path):
    ranks.run(2, refuse, folder=tmp_path)


@launched
def use_callbacks_and_two_optimizers(folder):
    import lightning
    from lightning.pytorch import callbacks

    from fp8_distopt.integrations.lightning import grad_norm

    class Tuned(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.backbone, self.head = nn.Linear(16, 16), nn.Linear(16, 16)

        def training_step(self, batch):
            return (self.head(self.backbone(batch[0])) - 1).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.head.parameters(), **ADAMW)

    results = []
    for ours in (False, True):
        for epochs, resume in ((2, None), (3, folder / f"{ours}.ckpt")):
            trainer = make_trainer(ours, folder, max_epochs=epochs, callbacks=callbacks.BackboneFinetuning(1))
            trainer.fit(module := Tuned(), support.make_loader(), ckpt_path=resume)
            trainer.save_checkpoint(folder / f"{ours}.ckpt")
        results.append(module.state_dict())
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)

    class Recorded(Tuned):
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.head.parameters(), **ADAMW)
            optimizer.register_step_post_hook(lambda *_: seen.append(self.head.weight.dequantize()))
            return optimizer

    seen, module = [], fd.convert_to_fp8(Recorded())
    trainer = make_trainer(True, folder / "averaged", callbacks=callbacks.EMAWeightAveraging(decay=0.9))
    trainer.fit(module, support.make_loader())
    average = functools.reduce(lambda average, weight: average.lerp(weight, 0.1), seen)
    master = trainer.optimizers[0].full_state(module.head.weight)["master"]
    assert (master - average).norm() < 1e-4 * (seen[-1] - average).norm()

    class Adversarial(Tuned):
        def training_step(self, batch):
            for optimizer, name in zip(self.optimizers(), ("backbone", "head"), strict=True):
                optimizer.zero_grad()
                self.manual_backward(self.get_submodule(name)(batch[0]).sum())
                assert grad_norm(self, 2)[f"grad_2.0_norm/{name}.bias"] == 4 * len(batch[0])
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.AdamW(part.parameters()) for part in (self.backbone, self.head)]

    module = Adversarial()
    module.automatic_optimization = False
    trainer = make_trainer(
        True, folder / "two", max_epochs=1, accumulate_grad_batches=1, gradient_clip_val=None
    )
    trainer.fit(module, support.make_loader())
    assert trainer.global_step > 2


def test_fine_tuning_resumes_averaging_in_fp8_works_and_two_optimizers_log(ranks, tmp_path):
    ranks.run(1, use_callbacks_and_two_optimizers, folder=tmp_path)
