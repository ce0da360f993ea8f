"""The `gpt` benchmark: a training iteration on one rank, with FP8, with plain AdamW, and with torchao."""

import dataclasses
import importlib.util
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from fp8_distopt.bench.report import Report
from fp8_distopt.bench.timing import Case, time_interleaved
from fp8_distopt.errors import DistOptError
from fp8_distopt.pretrain.config import TrainConfig
from fp8_distopt.pretrain.data import VOCAB_SIZE
from fp8_distopt.pretrain.gpt.model import next_token_loss
from fp8_distopt.pretrain.gpt.trainer import build_model, build_optimizer, resolve_dtype
from fp8_distopt.runtime import devices

OURS = "FP8, fp8_distopt"
TORCHAO = "torchao float8, compiled"
_LARGE = TrainConfig(layers=4, width=4096, heads=32, seq_len=2048, batch_size=8, lr=1e-4)
_LARGE_NEEDS_BYTES = 70e9  # for four models and their optimizers
_MEDIUM = dataclasses.replace(_LARGE, layers=1, batch_size=4)


def default_config(device: torch.device) -> TrainConfig:
    """Return the demo's GPT for a CPU, and a large one that fits for a GPU."""
    free = devices.free_bytes(device)
    return TrainConfig() if free is None else _LARGE if free > _LARGE_NEEDS_BYTES else _MEDIUM


def run(device: torch.device, rounds: int, config: TrainConfig, with_compile: bool = False) -> Report:
    """`with_compile` also times each case compiled, and adds the blockwise recipe and torchao."""
    batch = torch.randint(VOCAB_SIZE, (config.batch_size, config.seq_len + 1), device=device)
    dense_config, optimizers = dataclasses.replace(config, fp8=False), []
    compiled_loss = torch.compile(next_token_loss, dynamic=False) if with_compile else next_token_loss

    def iterate(model: nn.Module, step: Callable[[], object], loss: Callable[..., torch.Tensor]) -> None:
        loss(model, batch).backward()
        step()

    def cases_of(
        name: str, model: nn.Module, step: Callable[[], object], is_ours: bool = False
    ) -> list[Case]:
        eager = Case(name, partial(iterate, model, step, next_token_loss), is_ours=is_ours)
        compiled = Case(f"{name}, compiled", partial(iterate, model, step, compiled_loss), is_ours=is_ours)
        return [eager, compiled] if with_compile else [eager]

    baseline = f"{str(resolve_dtype(config.dtype, device)).removeprefix('torch.')}, AdamW(fused=True)"
    model = build_model(dense_config, device)
    cases, absent = cases_of(baseline, model, _adamw_step(model, config)), {}
    for recipe in dict.fromkeys([config.recipe, "blockwise"] if with_compile else [config.recipe]):
        model = build_model(dataclasses.replace(config, recipe=recipe), device)
        optimizers.append(optimizer := build_optimizer(config, model))
        name = OURS if recipe == config.recipe else f"{OURS}, {recipe}"
        cases += cases_of(name, model, partial(_step, optimizer), is_ours=True)
    if with_compile and importlib.util.find_spec("torchao") is None:
        absent[TORCHAO] = "torchao is not installed; install the bench extra"
    elif with_compile:  # its casts are slow unless the compiler fuses them, so it has no eager case
        theirs = with_torchao_float8(build_model(dense_config, device), device)
        cases.append(Case(TORCHAO, partial(iterate, theirs, _adamw_step(theirs, config), compiled_loss)))

    rows = time_interleaved(cases, device, rounds)
    if skipped := sum(int(optimizer.skipped_steps) for optimizer in optimizers):
        raise DistOptError(f"bench gpt skipped {skipped} non-finite steps, so its times are wrong. Lower lr.")
    tokens = config.batch_size * config.seq_len
    kernels = "" if config.kernels == "auto" else f"{config.kernels} kernels, "
    title = (
        f"GPT iteration: {config.layers} layers of width {config.width}, {tokens} tokens, "
        f"{config.recipe}, {config.precision}, {kernels}{rounds} rounds"
    )
    report = Report(title, rows, baseline, absent=absent)
    report.findings.append(f"FP8 trains {tokens / report[OURS].median:,.0f} tokens per second")
    if with_compile and not absent:
        speedup = report[TORCHAO].median / report[f"{OURS}, compiled"].median
        report.findings.append(f"Compiled, it is {speedup:.2f} times as fast as torchao's float8")
    return report


def with_torchao_float8(model: nn.Module, device: torch.device) -> nn.Module:
    """Convert the layers that `convert_to_fp8` converts, with torchao's default: one scale per tensor."""
    float8 = importlib.import_module("torchao.float8")
    config = float8.Float8LinearConfig(emulate=devices.fp8_matmul_problem(device) is not None)
    return float8.convert_to_float8_training(
        model, config=config, module_filter_fn=lambda _, name: name != "head"
    )


def _adamw_step(model: nn.Module, config: TrainConfig) -> Callable[[], None]:
    adamw = torch.optim.AdamW(model.parameters(), config.lr, (config.beta1, config.beta2), fused=True)

    def step() -> None:
        nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm)
        _step(adamw)

    return step


def _step(optimizer: torch.optim.Optimizer) -> None:
    optimizer.step()
    optimizer.zero_grad()
