"""Lightning under `shard_params`, against the same program under `shard_grads`."""

import gc

import pytest
import torch
import torch.distributed as dist

import fp8_distopt as fd
from tests.integrations.frameworks import support
from tests.integrations.frameworks.support import GRADS, KEPT, PARAMS, launched
from tests.integrations.frameworks.test_lightning import make_trainer, train
from tests.optim.sharded.twins import Lm, loss_of, tokens

pytestmark = pytest.mark.integration


@launched
def follow_shard_grads(folder, settings, modes):
    expected = train(True, folder / "grads", options=GRADS, **settings)
    for number, options in enumerate(modes):
        actual = train(True, folder / f"params-{number}", options=options, **settings)
        support.assert_identical(actual, expected)
        assert actual["validation"] == expected["validation"]
    for saved, options in (("grads", PARAMS), ("params-0", GRADS)):
        resumed = train(
            True, folder / f"from-{saved}", folder / saved / "epoch=0.ckpt", options=options, **settings
        )
        support.assert_identical(resumed, expected)


MANUAL = {"manual": True, "accumulate_grad_batches": 1, "gradient_clip_val": None, "precision": "bf16-true"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "modes"),
    [({"fp8": True, "precision": "bf16-mixed"}, [PARAMS, *KEPT]), (MANUAL, [PARAMS])],
    ids=["automatic", "manual"],
)
def test_training_and_resuming_are_bit_equal_to_shard_grads(ranks, tmp_path, settings, modes):
    ranks.run(2, follow_shard_grads, folder=tmp_path, settings=settings, modes=modes)


def uneven_module():
    """Rank 0 samples in its hooks, and rank 1 makes more forward passes in each step of evaluation."""
    import lightning
    import torchmetrics

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.lm, self.mean, self.seen = Lm(depth=3), torchmetrics.MeanMetric(), []
            self.example_input_array = tokens(0)

        def forward(self, batch):
            return self.lm(batch)

        def training_step(self, number):
            return loss_of(self.lm, number)

        def validation_step(self, number):
            self.mean.update(loss := self.predict_step(number))
            self.log("metric", self.mean)
            self.log("loss", loss, sync_dist=True, batch_size=1)

        def test_step(self, number):
            self.seen.append(self.all_gather(self.predict_step(number)))
            self.log("loss", self.predict_step(number), on_step=True, sync_dist=True, batch_size=1)

        def predict_step(self, number):
            return sum(loss_of(self.lm, number + extra) for extra in range(1 + self.global_rank))

        @torch.no_grad()
        def sample(self, *_):
            if self.global_rank == 0:
                self.seen.append(self(tokens(9)).sum())

        on_train_batch_end = on_validation_epoch_end = on_train_epoch_end = sample
        on_train_end = on_predict_end = on_test_end = sample

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.01)

    return fd.convert_to_fp8(Module())


@launched
def read_unevenly(folder):
    def run(name, options):
        module, uneven = uneven_module(), range(1 + dist.get_rank())
        settings = {"max_epochs": 1, "accumulate_grad_batches": 1, "enable_model_summary": True}
        trainer = make_trainer(True, folder / name, options, num_sanity_val_steps=0, **settings)
        trainer.fit(module, range(2), uneven)
        results = [trainer.validate(module, uneven, "best", verbose=False), trainer.predict(module, uneven)]
        del trainer
        later = make_trainer(True, folder / name, options)
        module.trainer = later
        gc.collect()  # the weights outlast their optimizer
        results.append(later.test(module, range(1), verbose=False))
        dist.barrier()
        return results, module.seen, module.state_dict()

    torch.testing.assert_close(run("params", PARAMS), run("grads", GRADS), rtol=0, atol=0)


def test_ranks_may_read_unevenly_in_steps_and_hooks(ranks, tmp_path):
    ranks.run(2, read_unevenly, folder=tmp_path)


@launched
def save_alone(folder):
    trainer = make_trainer(True, folder, PARAMS, {"save_timeout": 0.2}, max_epochs=0, limit_val_batches=0)
    trainer.fit(uneven_module(), range(1))
    if trainer.is_global_zero:
        with pytest.raises(fd.RankMismatchError, match="must run on every rank"):
            trainer.save_checkpoint(folder / "alone.ckpt")
    dist.barrier()
    trainer.strategy.barrier()


def test_a_save_on_rank_0_alone_is_an_error(ranks, tmp_path):
    ranks.run(2, save_alone, folder=tmp_path)
