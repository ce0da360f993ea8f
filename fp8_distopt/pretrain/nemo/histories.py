"""Delayed scaling's amax histories, for which Megatron's checkpoint format has no place.

They belong to one rank's cut of each weight, so a run at other model-parallel sizes starts them afresh.
"""

from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from megatron.core import parallel_state

from fp8_distopt.optim import parts, state
from fp8_distopt.optim.catalog import Entry
from fp8_distopt.optim.engine import Engine
from fp8_distopt.optim.restore import overwriting, restore
from fp8_distopt.pretrain.nemo.trainer import MegatronTrainer
from fp8_distopt.recipes import DelayedScaling


def save(folder: Path, trainer: MegatronTrainer) -> None:
    tensors = {
        f"{number}.{entry.name}.{name}": tensor.to("cpu", copy=True).contiguous()
        for number, engine in _engines(trainer)
        for entry in engine.trained
        if isinstance(entry.recipe, DelayedScaling)
        for name, tensor in state.replicated_parts(engine, entry).items()
    }
    if tensors and parallel_state.get_expert_data_parallel_rank() == 0:
        (folder / _file_name(trainer)).write_bytes(safetensors.torch.save(tensors))


@torch.no_grad()
def load(folder: Path, trainer: MegatronTrainer) -> None:
    """Collective, once the masters are loaded."""
    if not (path := folder / _file_name(trainer)).exists():
        return
    tensors = safetensors.torch.load(path.read_bytes())

    def with_history(number: int, engine: Engine, entry: Entry) -> parts.Saved:
        own = {name: piece.get().clone() for name, piece in state.own_pieces(engine, entry).items()}
        for name in parts.REPLICATED if isinstance(entry.recipe, DelayedScaling) else ():
            if (key := f"{number}.{entry.name}.{name}") in tensors:
                own[name] = tensors[key]
        facts = state.facts(entry, trainer.optimizer.optimizer.steps)
        return parts.Saved.of(own, engine.held.home_of(entry.index)[1].param_start, **facts)

    for number, engine in _engines(trainer):
        with overwriting(engine):
            restore(engine, partial(with_history, number, engine))


def _engines(trainer: MegatronTrainer) -> list[tuple[int, Engine]]:
    return list(enumerate(part.engine for part in trainer.optimizer.optimizer.parts))


def _file_name(trainer: MegatronTrainer) -> str:
    groups = {
        "tp": parallel_state.get_tensor_model_parallel_group(),
        "pp": parallel_state.get_pipeline_model_parallel_group(),
        "ep": parallel_state.get_expert_model_parallel_group(),
    }
    place = "-".join(f"{name}{group.rank()}of{group.size()}" for name, group in groups.items())
    return f"amax-{place}-chunks{len(trainer.chunks)}.safetensors"
