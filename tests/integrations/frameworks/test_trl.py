"""TRL's trainers, combined with this package's `Trainer`."""

import math

import pytest
import torch
import torch.distributed as dist

import fp8_distopt as fd
from tests.integrations.frameworks import support, tiny_lm
from tests.integrations.frameworks.support import OPTIONS, launched

pytestmark = pytest.mark.integration


def pretrained(folder, kind="llama", dtype=torch.float32):
    """Load from a folder, where TRL will look for the reference model."""
    import transformers

    folder = folder / "pretrained"
    if dist.get_rank() == 0 and not folder.exists():
        tiny_lm.language_model(kind, dtype).save_pretrained(folder)
    dist.barrier()
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def make_trainer(method, model, folder, bases=None, settings=None, **arguments):
    import trl

    from fp8_distopt.integrations.transformers import Trainer

    support.reset_accelerate()
    theirs = getattr(trl, f"{method}Trainer")
    bases = {None: (Trainer, theirs), "reversed": (theirs, Trainer), "stock": (theirs,)}[bases]
    defaults = {"max_steps": 4, "logging_steps": 1, "learning_rate": 1e-2}
    defaults["per_device_train_batch_size"] = len(tiny_lm.TOKENS) // dist.get_world_size()
    defaults |= {"adam_epsilon": 1e-4, "use_cpu": True, "bf16": False, "disable_tqdm": True}
    config = getattr(trl, f"{method}Config")(str(folder), **defaults | (settings or {}))
    arguments |= {"optimizer_options": OPTIONS} if bases[0] is Trainer else {}
    data = tiny_lm.texts() if method == "SFT" else tiny_lm.preferences()
    return type("Combined", bases, {})(
        model=model, args=config, train_dataset=data, processing_class=tiny_lm.tokenizer(), **arguments
    )


def losses_of(trainer, resume=None):
    trainer.train(resume)
    dist.barrier()
    return [log["loss"] for log in trainer.state.log_history if "loss" in log]


def in_fp8(model):
    return {name: p.fp8.recipe for name, p in model.named_parameters() if isinstance(p, fd.Fp8Weight)}


@launched
def fine_tune(folder, with_lora):
    def run(name, fp8, resume=None):
        model = fd.convert_to_fp8(pretrained(folder)) if fp8 else pretrained(folder)
        options = {"peft_config": tiny_lm.lora()} if with_lora else {}
        bases = "stock" if name == "stock" else None
        trainer = make_trainer("SFT", model, folder / name, bases, {"save_steps": 2}, **options)
        assert len(in_fp8(trainer.model)) == 7 * fp8
        return losses_of(trainer, resume), trainer.model.state_dict()

    (stock, _), (dense, _), (fp8, weights) = run("stock", False), run("dense", False), run("fp8", True)
    assert dense == pytest.approx(stock, rel=1e-4)
    assert fp8 == pytest.approx(stock, rel=0.05) and fp8[-1] < 0.9 * fp8[0]
    _, resumed = run("resumed", True, str(folder / "fp8" / "checkpoint-2"))
    torch.testing.assert_close(resumed, weights, rtol=0, atol=0)


@pytest.mark.parametrize("with_lora", [False, True])
@pytest.mark.parametrize("size", [pytest.param(1, marks=pytest.mark.slow), 2])
@pytest.mark.slow
def test_sft_follows_the_stock_trainer_and_resumes(ranks, tmp_path, size, with_lora):
    ranks.run(size, fine_tune, folder=tmp_path, with_lora=with_lora)


def assert_starts_at_ln_2(trainer):
    losses = losses_of(trainer)
    assert losses[0] == pytest.approx(math.log(2), abs=1e-6) and losses[-1] < 0.68


@launched
def prefer(folder, case):
    import peft

    kind, dtype = ("gpt2", torch.bfloat16) if case == "Conv1D in BF16" else ("llama", torch.float32)
    model, options = pretrained(folder, kind, dtype), {}
    if "adapter" in case:
        model = peft.get_peft_model(model, tiny_lm.lora(init_lora_weights="reference" in case))
    if case != "converted last":
        fd.convert_to_fp8(model, "mxfp8", lambda _, name: "mlp" in name, frozen="adapter" in case)
        fd.convert_to_fp8(model, "delayed", lambda _, name: "o_proj" not in name, frozen="adapter" in case)
    if "reference" in case:
        options["ref_model"] = pretrained(folder)
    if case == "peft_config":
        options["peft_config"] = tiny_lm.lora()
    if "precomputed" in case:
        options["settings"] = {"precompute_ref_log_probs": True}
    trainer = make_trainer("DPO", model, folder, "reversed" if case == "bases reversed" else None, **options)
    if case == "converted last":
        fd.convert_to_fp8(trainer.model)
    assert_starts_at_ln_2(trainer)
    if trainer.ref_model is not None:
        assert list(in_fp8(trainer.ref_model).values()) == list(in_fp8(model).values()) != []
        weights = [p for p in trainer.ref_model.parameters() if isinstance(p, fd.Fp8Weight)]
        assert all(weight.fp8.master is None for weight in weights)


SLOW_CASES = ["trained adapter", "adapter and reference", "Conv1D in BF16", "bases reversed"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "case"),
    [
        *((2, case) for case in ("TRL loads it", "own reference", "peft_config", "converted last")),
        *((2, case) for case in SLOW_CASES),
        # TRL cannot precompute on several ranks for a data set that is only in memory.
        *((1, case) for case in ("TRL loads it", "precomputed reference")),
        (1, "precomputed"),
    ],
)
def test_the_first_dpo_loss_is_ln_2(ranks, tmp_path, size, case):
    ranks.run(size, prefer, folder=tmp_path, case=case)


@launched
def follow_the_policy(folder):
    """The reference moves 1% of the way in each step, which is far less than FP8's spacing."""
    settings = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.01}
    trainer = make_trainer("DPO", fd.convert_to_fp8(pretrained(folder)), folder, settings=settings)
    assert_starts_at_ln_2(trainer)
    start, policy, reference = (
        model.model.layers[0].mlp.up_proj.weight
        for model in (pretrained(folder), trainer.model, trainer.ref_model)
    )
    moved, direction = reference.fp8.unrounded_values() - start, policy - start
    assert 0.02 < (moved * direction).sum() / direction.square().sum() < 0.04


def test_a_synchronized_reference_keeps_small_updates(ranks, tmp_path):
    ranks.run(2, follow_the_policy, folder=tmp_path)
