from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fp8_distopt as fd
from tests.integrations.frameworks import support
from tests.integrations.frameworks.support import CLIP, OPTIONS, launched

pytestmark = pytest.mark.integration

# Ten batches for each of two ranks, so the epoch's last step accumulates fewer than the others.
ROWS = [{"input_ids": row, "labels": row} for row in (torch.arange(80)[:, None] * 7 + torch.arange(8)) % 32]


def make_trainer(ours, folder, seed=0, fp8=False, options=None, kind="Trainer", keywords=None, **arguments):
    import transformers  # slow, and only the ranks need it

    from fp8_distopt.integrations import transformers as adapter

    support.reset_accelerate()
    torch.manual_seed(seed + dist.get_rank())
    config = transformers.GPT2Config(
        vocab_size=32, n_embd=32, n_layer=1, n_head=2, n_positions=8, bos_token_id=0, eos_token_id=0
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    settings = {
        "max_steps": 6,
        "save_steps": 3,
        "logging_steps": 1,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 3,
        "max_grad_norm": CLIP,
        "learning_rate": 1e-2,
        "weight_decay": 0.1,
        "adam_beta2": 0.95,
        "adam_epsilon": 1e-4,
        "use_cpu": support.device_type() == "cpu",
        "disable_tqdm": True,
    }
    settings = getattr(transformers, kind.replace("Trainer", "TrainingArguments"))(
        folder, **settings | arguments
    )
    if fp8:
        fd.convert_to_fp8(model)
    extra = {"optimizer_options": OPTIONS | (options or {})} if ours else {}
    trainer_class = getattr(adapter if ours else transformers, kind)
    return trainer_class(
        model, settings, train_dataset=ROWS, eval_dataset=ROWS[:8], **extra | (keywords or {})
    )


def train(ours, folder, resume=None, **arguments):
    trainer = make_trainer(ours, folder, seed=10 * bool(resume), **arguments)
    trainer.train(resume and str(resume))
    assert (trainer.model_wrapped is trainer.model) == ours
    dist.barrier()
    logs = [log for log in trainer.state.log_history if "loss" in log]
    return {
        "norms": [log["grad_norm"] for log in logs],
        "losses": [log["loss"] for log in logs],
        "weights": trainer.model.state_dict(),
        "optimizer": torch.load(folder / f"checkpoint-{len(logs)}" / "optimizer.pt", weights_only=True),
    }


@launched
def follow_adamw(folder):
    stock = train(False, folder / "stock")
    with support.counted_reductions() as reductions:
        ours = train(True, folder / "ours")
    assert reductions() == 6
    support.assert_same_run(ours, stock)
    assert ours["losses"] == pytest.approx(stock["losses"], rel=1e-4)
    support.assert_resumes(train, folder, "checkpoint-3", ours, stock)


def test_matches_the_stock_trainer_across_resumes_and_world_sizes(ranks, tmp_path):
    ranks.run(2, follow_adamw, folder=tmp_path)
    ranks.run(1, support.resume_alone, train=train, folder=tmp_path, saved="checkpoint-3")


@launched
def follow_with(folder, tolerance, arguments):
    runs = (train(ours, folder / str(ours), max_steps=3, **arguments) for ours in (True, False))
    support.assert_same_run(*runs, tolerance=tolerance)


@pytest.mark.parametrize(
    ("arguments", "tolerance"),
    [
        ({"bf16": True}, 2e-2),
        ({"max_grad_norm": 0, "kind": "Seq2SeqTrainer"}, 1e-4),
        ({"activation_checkpointing": True, "eval_on_start": True, "optim": "adamw_torch"}, 1e-4),
    ],
    ids=["bf16", "a subclass without clipping", "recomputation"],
)
def test_other_settings_follow_the_stock_trainer(ranks, tmp_path, arguments, tolerance):
    ranks.run(2, follow_with, folder=tmp_path, tolerance=tolerance, arguments=arguments)


@launched
def learn_in_fp8(folder):
    import transformers

    settings = {"fp8": True, "options": {"precision": "compact"}, "max_steps": 16, "save_steps": 8}
    settings |= {"gradient_accumulation_steps": 1, "max_grad_norm": 1.0, "learning_rate": 3e-2}
    whole = train(True, folder / "whole", **settings)
    assert whole["losses"][-1] < whole["losses"][0] / 2
    support.assert_identical(
        train(True, folder / "resumed", folder / "whole" / "checkpoint-8", **settings), whole
    )

    # Select the worst checkpoint, so that the restored model is not the last one.
    best = {"eval_strategy": "steps", "load_best_model_at_end": True, "greater_is_better": True}
    trainer = make_trainer(True, folder / "best", **settings | best | {"max_steps": 2, "save_steps": 1})
    trainer.train()
    assert trainer.state.best_global_step == 1
    if trainer.is_world_process_zero():
        trainer.save_model(folder / "model")
    dist.barrier()
    for saved in (folder / "model", trainer.state.best_model_checkpoint):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(saved, use_kernels=False)
        loaded.to(trainer.args.device)
        torch.testing.assert_close(loaded.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)


def test_an_fp8_model_learns_resumes_and_is_saved_by_rank_0_alone(ranks, tmp_path):
    ranks.run(2, learn_in_fp8, folder=tmp_path)


@launched
def refuse(folder):
    with pytest.raises(fd.ConfigError, match="bf16_full_eval would convert FP8 weights"):
        make_trainer(True, folder, fp8=True, bf16_full_eval=True)
    import transformers

    with pytest.raises(fd.ConfigError, match="SGD"):
        make_trainer(True, folder, optim="sgd").train()
    with mock.patch("signal.signal"), pytest.raises(fd.ConfigError, match="enable_jit_checkpoint"):
        make_trainer(True, folder, enable_jit_checkpoint=True)
    with mock.patch.object(transformers.TrainingArguments, "n_gpu", 2):  # noqa: SIM117
        with pytest.raises(fd.ConfigError, match="DataParallel"):
            make_trainer(True, folder)


def test_unsupported_uses_are_rejected_by_name(ranks, tmp_path):
    ranks.run(2, refuse, folder=tmp_path)
