"""The model, its optimizer and one iteration. No files, clocks or printing, so benchmarks can use it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from fp8_distopt.fp8.convert import convert_to_fp8
from fp8_distopt.optim.adam import DistributedAdam
from fp8_distopt.pretrain.data import VOCAB_SIZE
from fp8_distopt.pretrain.gpt.config import TrainConfig
from fp8_distopt.pretrain.gpt.graphed import GraphedIteration
from fp8_distopt.pretrain.gpt.model import GPT, next_token_loss
from fp8_distopt.pretrain.ranks import Placement, mean_over_ranks
from fp8_distopt.runtime import devices


def resolve_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        return torch.float32 if devices.is_host(device) else torch.bfloat16
    return getattr(torch, name)


def build_model(config: TrainConfig, device: torch.device) -> GPT:
    torch.manual_seed(config.seed)
    with torch.device("cpu") if devices.is_traced(device) else device:  # XLA would compile each initializer
        model = GPT(VOCAB_SIZE, config.seq_len, config.layers, config.width, config.heads)
    model.to(device, resolve_dtype(config.dtype, device))
    model.head.weight = model.token_embedding.weight  # a move to XLA unties them
    if config.fp8:
        convert_to_fp8(model, recipe=config.recipe, transpose_cache=config.transpose_cache)
    return model


def decay_groups(parameters: Sequence[torch.Tensor]) -> list[dict[str, Any]]:
    matrices = [parameter for parameter in parameters if parameter.ndim > 1]
    vectors = [parameter for parameter in parameters if parameter.ndim <= 1]
    return [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]


def build_optimizer(config: TrainConfig, model: nn.Module) -> DistributedAdam:
    return DistributedAdam(
        decay_groups(list(model.parameters())),
        lr=config.lr,
        betas=(config.beta1, config.beta2),
        weight_decay=config.weight_decay,
        model=model,
        max_grad_norm=config.max_grad_norm or None,
        bucket_cap_mb=config.bucket_cap_mb,
        precision=config.precision,
        shard_grads=config.shard_grads,
        shard_size=config.shard_size or None,
        overlap_grad_sync=config.overlap_grad_sync,
        overlap_param_sync=config.overlap_param_sync,
        kernels=config.kernels,
    )


def run_iteration(model: nn.Module, optimizer: DistributedAdam, micro_batches: torch.Tensor) -> torch.Tensor:
    """Forward, backward and step on [micro-batches, sequences, seq_len + 1]. Returns the global mean loss.

    It reads nothing back from the device, so that it can be captured in a CUDA graph.
    """
    count = len(micro_batches)
    total = torch.zeros((), device=micro_batches.device)
    for index, sequences in enumerate(micro_batches):
        with optimizer.no_sync() if index < count - 1 else nullcontext():
            loss = next_token_loss(model, sequences) / count
            loss.backward()
        total += loss.detach()
    # Before the step: behind it, this would queue after the gathers that the next forward should overlap.
    mean_over_ranks(total)
    optimizer.step()
    optimizer.zero_grad()
    return total


class Trainer:
    """One rank of the default process group, or the only one. Its methods take global batches."""

    def __init__(
        self,
        config: TrainConfig,
        device: torch.device,
        make_optimizer: Callable[[TrainConfig, GPT], Any] = build_optimizer,
    ) -> None:
        self._placement = Placement.from_process_group()
        shape = (
            config.micro_batches,
            config.micro_batch_size(self._placement.world_size),
            config.seq_len + 1,
        )
        self.inputs = torch.zeros(shape, dtype=torch.long, device=device)  # never moves, for graph replay
        self.model = build_model(config, device)
        self.optimizer: DistributedAdam = make_optimizer(config, self.model)
        iteration = partial(run_iteration, self.model, self.optimizer, self.inputs)
        self._graph = GraphedIteration(iteration, self.optimizer, device) if config.cuda_graph else None
        self._iterate = self._graph or iteration

    def step(self, batch: torch.Tensor, lr: float) -> torch.Tensor:
        self._load_own_share(batch)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        return self._iterate()

    def set_hyperparameters(self, config: TrainConfig) -> None:
        """A checkpoint brings its own, and the keys overrule them."""
        matrices, vectors = self.optimizer.param_groups
        matrices["betas"] = vectors["betas"] = (config.beta1, config.beta2)
        matrices["weight_decay"] = config.weight_decay
        self.optimizer.max_grad_norm = config.max_grad_norm or None

    def close(self) -> None:
        """Call before destroying the process group: NCCL waits for every graph that holds its collectives."""
        if self._graph is not None:
            self._graph.reset()

    @torch.no_grad()
    def evaluate(self, batches: torch.Tensor) -> torch.Tensor:
        losses = []
        for batch in batches:
            self._load_own_share(batch)
            losses += [next_token_loss(self.model, sequences) for sequences in self.inputs]
            devices.run_traced(self.inputs.device)
        return mean_over_ranks(torch.stack(losses).mean())

    def _load_own_share(self, batch: torch.Tensor) -> None:
        self.inputs.copy_(batch.view(self._placement.world_size, *self.inputs.shape)[self._placement.rank])
