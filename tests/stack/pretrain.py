"""One rank of `megatron.training.pretrain`, set up as Megatron-LM's `pretrain_gpt.py` does."""

import sys

import megatron.core.tokenizers.text  # noqa: F401  (importing it would take most of each rank's time)
import torch
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.training import argument_utils, arguments, get_args, global_vars, initialize, training

from fp8_distopt.integrations.megatron import install
from tests.stack.hardware import nothing, start_without_a_gpu


class Counting(torch.utils.data.Dataset):
    """Each sample counts in threes, from its own start."""

    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        return (index * 7 + 3 * torch.arange(get_args().seq_length + 1)) % 64


def datasets(sample_counts, vp_stage=None):
    return Counting(), Counting(), None


datasets.is_distributed = True


def _loss(losses):
    total, count = losses.float().sum(), torch.full((), losses.numel(), dtype=torch.int)
    return total, count, {"lm loss": torch.stack([total.detach(), count])}


def forward_step(batches, model, return_schedule_plan=False):
    text = next(batches)
    positions = torch.arange(text.shape[1] - 1).expand(len(text), -1)
    tokens, labels, positions = (
        part.chunk(get_args().context_parallel_size, dim=1)[parallel_state.get_context_parallel_rank()]
        for part in (text[:, :-1], text[:, 1:], positions)
    )
    mask = torch.ones(1, 1, tokens.shape[1], tokens.shape[1], dtype=torch.bool).triu(1)
    forward = model.build_schedule_plan if return_schedule_plan else model
    return forward(
        tokens, positions, mask, labels=labels.contiguous(), loss_mask=torch.ones(labels.shape)
    ), _loss


def run(side, flags, setup, keywords):
    training.initialize_megatron = start_without_a_gpu(initialize)
    initialize._compile_dependencies = nothing
    training.set_jit_fusion_options = training.warmup_training_kernels = training.report_memory = nothing
    if side == "ours":
        install(**{"kernels": "torch"} | keywords)
    finish = setup and setup()
    losses, norms, skipped, built = {}, {}, [], []

    def train_step(forward, batches, model, optimizer, *args, step=training.train_step, **kwargs):
        result = step(forward, batches, model, optimizer, *args, **kwargs)
        built[:], iteration = (model, optimizer), kwargs["iteration"] + 1
        if result[0]:
            losses[iteration] = result[0]["lm loss"].item()
        norms[iteration] = None if result[5] is None else float(result[5])
        skipped.extend([iteration] * result[1])
        return result

    training.train_step = train_step
    sys.argv = ["pretrain", *flags]
    args = arguments.parse_and_validate_args()
    is_hybrid = getattr(args, "hybrid_layer_pattern", None)
    model = (argument_utils.hybrid_config_from_args if is_hybrid else argument_utils.gpt_config_from_args)(
        args
    )
    config = argument_utils.pretrain_cfg_container_from_args(args, model)
    if hasattr(global_vars, "set_run_config"):  # from 0.20
        global_vars.set_run_config(config)
    try:
        training.pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step)
    except SystemExit as stop:  # --exit-interval
        if stop.code:
            raise
    return losses, norms, skipped, finish(*built) if callable(finish) else None
