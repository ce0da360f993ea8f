"""What a run was asked to do, and the checks that should fail before any rank starts."""

from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from fp8_distopt.comm.mesh import require_divides
from fp8_distopt.errors import ConfigError
from fp8_distopt.fp8.matmul import decoded_dtype, native_obstacle
from fp8_distopt.kernels import resolve_kernels, select_kernels
from fp8_distopt.precision import resolve_precision
from fp8_distopt.pretrain.data import Corpus
from fp8_distopt.pretrain.gpt.config import TrainConfig
from fp8_distopt.pretrain.gpt.trainer import Trainer, resolve_dtype
from fp8_distopt.pretrain.gpt.workload import ByteWorkload
from fp8_distopt.pretrain.job import Introduction, Workload, describe_setup
from fp8_distopt.pretrain.output import check_writable
from fp8_distopt.pretrain.ranks import Placement
from fp8_distopt.recipes import resolve_recipe
from fp8_distopt.runtime import devices


@dataclass(frozen=True)
class GptJob:
    config: TrainConfig
    data: Path | None
    out: Path

    def device(self, local_rank: int) -> torch.device:
        asked = self.config.device
        return devices.for_rank(devices.best_kind() if asked == "auto" else asked, local_rank)

    def ranks_up_to(self, most: int) -> int:
        """Only the CPU is worth sharing. A TPU gets one rank, since more would have to take all its chips."""
        device = self.device(0)
        if devices.is_host(device):
            return most
        return 1 if devices.is_traced(device) else min(most, devices.device_count(device.type))

    def load_corpus(self) -> Corpus:
        return Corpus.load(self.data, self.config.seq_len)

    def introduce(self, corpus: Corpus, world_size: int, device: torch.device) -> Introduction:
        config = self.config
        setup = describe_setup(config.recipe if config.fp8 else None, world_size, device)
        lines = [
            f"Text: {corpus.name}, {len(corpus.tokens):,} bytes, the last tenth held out",
            f"GPT: {config.layers} layers of width {config.width}, {setup}",
            self._describe_device(device, world_size),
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

    def _describe_device(self, device: torch.device, world_size: int) -> str:
        config = self.config
        facts = [f"{resolve_kernels(config.kernels, device)} kernels"]
        if config.fp8:
            block = resolve_recipe(config.recipe).input_block
            decoded = str(decoded_dtype(device, resolve_dtype(config.dtype, device))).removeprefix("torch.")
            emulated = native_obstacle(device, block) is not None
            if not devices.casts_fp8_exactly(device) or not facts[0].startswith("triton"):
                facts.append("FP8 casts in software")
            facts.append(f"FP8 matmuls emulated in {decoded}" if emulated else "FP8 matmuls native")
        if world_size > 1:
            facts.append(f"collectives: {devices.describe_collectives(device)}")
        return f"Device: {devices.describe(device)}; {'; '.join(facts)}"
