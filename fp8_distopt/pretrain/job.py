"""What a run was asked to do, and the checks that should fail before any rank starts."""

from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from fp8_distopt import devices
from fp8_distopt.comm.mesh import require_divides
from fp8_distopt.errors import ConfigError
from fp8_distopt.kernels import select_kernels
from fp8_distopt.precision import resolve_precision
from fp8_distopt.pretrain.config import TrainConfig
from fp8_distopt.pretrain.contract import Introduction, Workload
from fp8_distopt.pretrain.data import Corpus
from fp8_distopt.pretrain.output import check_writable
from fp8_distopt.pretrain.ranks import Placement
from fp8_distopt.pretrain.trainer import Trainer
from fp8_distopt.pretrain.workload import ByteWorkload
from fp8_distopt.recipes import resolve_recipe


@dataclass(frozen=True)
class Job:
    config: TrainConfig
    data: Path | None
    out: Path

    def device(self, local_rank: int) -> torch.device:
        kind = devices.default_device().type if self.config.device == "auto" else self.config.device
        if devices.is_host(torch.device(kind)):
            return torch.device(kind)
        available = devices.device_count(kind)
        if local_rank >= available:
            raise ConfigError(
                f"{local_rank + 1} rank(s) need a {kind} device each, but this machine has {available}; "
                + ("start fewer ranks, or set device=cpu" if available else "set device=cpu")
            )
        return torch.device(kind, local_rank)

    def load_corpus(self) -> Corpus:
        return Corpus.load(self.data, self.config.seq_len)

    def introduce(self, corpus: Corpus, world_size: int, device: torch.device) -> Introduction:
        config = self.config
        weights = f"FP8 weights ({config.recipe} scaling)" if config.fp8 else "no FP8"
        setup = f"{weights}, {world_size} {device.type} rank{'s' if world_size > 1 else ''}"
        lines = [
            f"Text: {corpus.name}, {len(corpus.tokens):,} bytes, the last tenth held out",
            f"GPT: {config.layers} layers of width {config.width}, {setup}",
        ]
        settings = {**asdict(config), "data": corpus.name, "ranks": world_size}
        title = f"{Path(corpus.name).name}: {setup}"
        return Introduction(title, lines, settings, corpus.unigram_entropy(), "byte")

    def start(self, corpus: Corpus, device: torch.device) -> Workload:
        return ByteWorkload(Trainer(self.config, device), corpus, self.config)

    def check(self, placement: Placement) -> None:
        """Raise ConfigError if the job cannot run at this place."""
        resolve_recipe(self.config.recipe)
        resolve_precision(self.config.precision)
        device = self.device(placement.local_rank)
        select_kernels(self.config.kernels, device)
        if self.config.cuda_graph and not devices.supports_graphs(device):
            raise ConfigError(
                f"cuda_graph=true needs a CUDA device, but this run is on {device}; leave it out"
            )
        self.config.micro_batch_size(placement.world_size)
        require_divides(self.config.shard_size or 1, placement.world_size)
        self.load_corpus()
        if placement.rank == 0:  # last, so that a refused job leaves no folder behind
            check_writable(self.out)
