"""A run from a NeMo config, and the checks that should fail before any rank starts."""

import importlib.util
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist

from fp8_distopt.errors import ConfigError
from fp8_distopt.integrations import megatron
from fp8_distopt.kernels import select_kernels
from fp8_distopt.pretrain.job import Introduction, Workload, describe_setup
from fp8_distopt.pretrain.nemo.config import NemoConfig
from fp8_distopt.pretrain.nemo.shape import parameter_count
from fp8_distopt.pretrain.nemo.supply import Supply, load_supply
from fp8_distopt.pretrain.output import check_writable
from fp8_distopt.pretrain.ranks import Placement
from fp8_distopt.runtime import devices

# Megatron warns of norms that this model does not use, and torch of the names by which Megatron calls it.
_NOISE = ("Apex is not installed", r"`torch\.distributed\.\w+` is deprecated")
_LEAST_BYTES_PER_PARAMETER = 6  # of the leanest preset, over all ranks


@dataclass(frozen=True)
class NemoJob:
    config: NemoConfig
    out: Path
    started: float = field(default_factory=time.time)  # trainer.max_time counts from here

    def ranks_to_start(self) -> int:
        """When neither --nproc nor a launcher says."""
        config = self.config
        if config.nodes > 1:
            raise ConfigError(
                f"trainer.num_nodes={config.nodes} needs torchrun on each node, as in "
                "examples/nemo/launch.sh; to run on this machine alone, give --nproc N"
            )
        return config.devices or devices.device_count("cuda") or 1

    def device(self, local_rank: int) -> torch.device:
        available = devices.device_count("cuda")
        if not available:
            return torch.device("cpu")
        if self.config.device == "cpu":
            raise ConfigError(
                "trainer.accelerator=cpu needs the GPUs hidden, as megatron-core uses any that it sees; "
                "set CUDA_VISIBLE_DEVICES to nothing"
            )
        if local_rank >= available:
            raise ConfigError(
                f"{local_rank + 1} ranks need a GPU each, but this machine has {available}; start fewer ranks"
            )
        return torch.device("cuda", local_rank)

    def check(self, placement: Placement) -> None:
        """Raise ConfigError if the job cannot run at this place."""
        if importlib.util.find_spec("megatron") is None:
            raise ConfigError("train --config needs megatron-core; install fp8-distopt's megatron extra")
        config, device = self.config, self.device(placement.local_rank)
        select_kernels(config.optim.kernels, device)
        config.micro_batches(placement.world_size)
        config.state_copies(placement.world_size)
        count = parameter_count(config.shape, self.load_corpus().vocab_size)
        if devices.is_host(device):
            _require_host_memory(count, share=(placement.local_rank + 1) / placement.world_size)
        if placement.rank == 0:  # last, so that a refused job leaves no folder behind
            check_writable(self.out)

    def load_corpus(self) -> Supply:
        return load_supply(self.config)

    def introduce(self, corpus: Supply, world_size: int, device: torch.device) -> Introduction:
        config, text = self.config, corpus.corpus
        shape, count = config.shape, parameter_count(config.shape, corpus.vocab_size)
        setup = describe_setup(config.fp8.name if config.fp8 else None, world_size, device)
        size = f", {len(text.tokens):,} tokens, the last tenth held out" if text else ""
        lines = config.remarks()
        if config.device == "cuda" and devices.is_host(device):
            lines.append(
                "Note: trainer.accelerator asks for a GPU, but there is none, so this runs on the CPU"
            )
        if config.devices and config.nodes * config.devices != world_size:
            asked = f"trainer.num_nodes={config.nodes} and trainer.devices={config.devices}"
            lines.append(f"Note: the {world_size} rank(s) that were started take the place of {asked}")
        lines += [
            f"Data: {corpus.name}{size}",
            f"GPT: {count:,} parameters in {shape.layers} layers of width {shape.width}, {setup} "
            f"({config.parallel.describe(world_size)})",
        ]
        return Introduction(
            f"{Path(corpus.name).name}: {setup}",
            lines,
            {**config.settings, "data": corpus.name, "ranks": world_size},
            text.unigram_entropy() if text else None,
            "token",
        )

    def start(self, corpus: Supply, device: torch.device) -> Workload:
        limit = self.config.max_seconds
        with ExitStack() as surroundings:
            surroundings.enter_context(megatron.run_on_cpu())
            surroundings.enter_context(warnings.catch_warnings())
            for message in _NOISE:
                warnings.filterwarnings("ignore", message)
            from fp8_distopt.pretrain.nemo.workload import MegatronWorkload

            surroundings.enter_context(_process_group(device))
            deadline = None if limit is None else self.started + limit
            return MegatronWorkload(self.config, corpus, device, self.out, deadline, surroundings)


@contextmanager
def _process_group(device: torch.device) -> Iterator[None]:
    """Megatron needs one even for a single rank."""
    with ExitStack() as stack:
        if not dist.is_initialized():
            backend = devices.collective_backend(device)
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
        yield


def _require_host_memory(parameters: int, share: float) -> None:
    """A config for a cluster would otherwise bring this machine down, rank by rank."""
    needed = parameters * _LEAST_BYTES_PER_PARAMETER * share
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > memory:
        raise ConfigError(
            f"a model of {parameters:,} parameters needs over {needed / 2**30:,.0f} GiB here, but this "
            f"machine has no GPU and {memory / 2**30:,.0f} GiB; lower model.num_layers and model.hidden_size"
        )
