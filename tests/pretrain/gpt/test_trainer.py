from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fp8_distopt.pretrain.data import Corpus
from fp8_distopt.pretrain.errors import DivergedError
from fp8_distopt.pretrain.gpt.job import GptWorkload
from fp8_distopt.pretrain.gpt.model import generate, next_token_loss
from fp8_distopt.pretrain.gpt.settings import parse_settings
from fp8_distopt.pretrain.gpt.trainer import Trainer, build_model, run_iteration
from fp8_distopt.pretrain.job import Progress
from fp8_distopt.pretrain.loop import run_steps
from tests.pretrain.runs import TINY

CPU = torch.device("cpu")
CONFIG = parse_settings(TINY)
CORPUS = Corpus.load(None, CONFIG.seq_len)


def steps_of(trainer, config):
    return run_steps(GptWorkload(trainer, CORPUS, config), config, Progress())


def test_the_model_cannot_see_later_tokens():
    model = build_model(replace(CONFIG, fp8=False), CPU)
    first, second = model(torch.tensor([[1, 2, 3, 4], [1, 2, 9, 4]]))
    torch.testing.assert_close(first[:2], second[:2])
    assert not torch.allclose(first[3], second[3])


def test_a_sample_follows_its_seed_and_may_exceed_the_context_length():
    model = build_model(replace(CONFIG, fp8=False), CPU)
    sample = generate(model, b"", 40, temperature=1.0, seed=1)
    assert len(sample) == 40
    assert sample == generate(model, b"", 40, temperature=1.0, seed=1)
    assert sample != generate(model, b"", 40, temperature=1.0, seed=2)
    likeliest = model(torch.tensor([list(b"ab")]))[0, -1].argmax()
    assert generate(model, b"ab", 1, temperature=0.0, seed=1) == bytes([likeliest])


def test_every_block_matrix_is_converted_to_fp8_but_not_the_head():
    model = build_model(CONFIG, CPU)
    converted = {name for name, weight in model.named_parameters() if type(weight).__name__ == "Fp8Weight"}
    assert converted == {f"blocks.0.{name}.weight" for name in ("qkv", "attention_out", "mlp_in", "mlp_out")}
    assert model.head.weight is model.token_embedding.weight


@pytest.mark.parametrize("micro_batches", [1, 4])
def test_without_fp8_the_run_follows_a_plain_adamw_loop(micro_batches):
    config = replace(CONFIG, fp8=False, steps=8, micro_batches=micro_batches, weight_decay=2.0)
    model = build_model(config, CPU)
    groups = [{"params": [p], "weight_decay": 2.0 if p.ndim == 2 else 0.0} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, betas=(config.beta1, config.beta2))

    for metrics in steps_of(Trainer(config, CPU), config):
        loss = next_token_loss(model, CORPUS.training_batch(config.seed, metrics.step, config.batch_size))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm)
        for group in optimizer.param_groups:
            group["lr"] = config.learning_rate(metrics.step)
        optimizer.step()
        optimizer.zero_grad()
        assert (metrics.loss, metrics.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-4)

    held_out = CORPUS.validation_batches(config.val_batches, config.batch_size).flatten(0, 1)
    assert metrics.val_loss == pytest.approx(next_token_loss(model, held_out).item(), rel=1e-4)


def test_with_muon_a_step_is_torchs_on_each_part_of_qkv_and_adamws_on_the_rest():
    config = replace(CONFIG, fp8=False, optimizer="muon", weight_decay=2.0, momentum=0.5, beta1=0.5)
    trainer, model = Trainer(config, CPU), build_model(config, CPU)
    before = {name: param.detach().clone() for name, param in model.named_parameters()}
    block = model.blocks[0]
    parts = block.qkv.weight.detach().chunk(3)
    hidden = [*parts, block.attention_out.weight, block.mlp_in.weight, block.mlp_out.weight]
    muon = torch.optim.Muon(hidden, 1e-2, weight_decay=2.0, momentum=0.5, adjust_lr_fn="match_rms_adamw")
    rest = [param for name, param in model.named_parameters() if "embedding" in name or "norm" in name]
    groups = [{"params": [p], "weight_decay": 2.0 if p.ndim == 2 else 0.0} for p in rest]
    adamw = torch.optim.AdamW(groups, 1e-2, betas=(0.5, config.beta2))
    for step in (1, 2, 3):
        batch = CORPUS.training_batch(0, step, config.batch_size)
        trainer.step(batch, lr=1e-2)
        next_token_loss(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm)
        for part, grad in zip(parts, block.qkv.weight.grad.chunk(3), strict=True):
            part.grad = grad
        muon.step()
        adamw.step()
        model.zero_grad()
    for (name, expected), param in zip(model.named_parameters(), trainer.model.parameters(), strict=True):
        assert (param - expected).norm() < 0.2 * (expected - before[name]).norm(), name  # torch's is BF16


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_fp8_training_beats_the_unigram_entropy(dtype):
    config = replace(CONFIG, dtype=dtype, steps=150, lr=1e-2, batch_size=16, val_batches=16, val_interval=0)
    *_, last = steps_of(Trainer(config, CPU), config)
    assert last.val_loss < CORPUS.unigram_entropy() - 0.3


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_an_iteration_reads_nothing_back_from_the_device(optimizer):
    operators = set()

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            operators.add(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    trainer = Trainer(replace(CONFIG, kernels="torch", micro_batches=2, optimizer=optimizer), CPU)
    trainer.step(CORPUS.training_batch(0, 1, CONFIG.batch_size), lr=1e-3)
    with Record():
        run_iteration(trainer.model, trainer.optimizer, trainer.inputs)
    assert "embedding_dense_backward" in operators
    assert not operators & {"_local_scalar_dense", "nonzero", "equal"}


def test_only_consecutive_non_finite_steps_stop_the_run():
    config = replace(CONFIG, steps=100)
    trainer = Trainer(config, CPU)
    rows = []

    def nan_except_at_step_20(module, inputs, logits):
        if logits.requires_grad and len(rows) + 1 != 20:
            logits.register_hook(lambda gradient: gradient * torch.nan)

    trainer.model.register_forward_hook(nan_except_at_step_20)
    with pytest.raises(DivergedError, match=r"at step 40: .* 20 steps in a row"):
        for metrics in steps_of(trainer, config):
            rows.append(metrics)
    assert [row.skipped for row in rows] == [True] * 19 + [False] + [True] * 20


def test_a_non_finite_final_validation_loss_fails_the_run():
    config = replace(CONFIG, steps=5, lr=1e30)
    with pytest.raises(DivergedError, match="final validation loss is not finite"):
        list(steps_of(Trainer(config, CPU), config))
