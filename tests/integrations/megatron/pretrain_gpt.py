"""Megatron-LM's own `pretrain` on the CPU. The first argument is "megatron" or "ours", the rest are its flags.

Its start-up wants a GPU, so this script makes the process groups and silences the rest.
"""

import sys
import typing
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
import typing_extensions

typing.override = typing_extensions.override  # all that megatron.training needs of Python 3.12

from megatron.core import parallel_state, tensor_parallel  # noqa: E402
from megatron.core.enums import ModelType  # noqa: E402
from megatron.training import argument_utils, arguments, initialize, training  # noqa: E402

from fp8_distopt.integrations.megatron import install, run_on_cpu  # noqa: E402

LENGTH, VOCABULARY = 16, 64


class Counting(torch.utils.data.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return (index * 7 + 3 * torch.arange(LENGTH + 1)) % VOCABULARY


def datasets(sample_counts, vp_stage=None):
    return Counting(), Counting(), None


def forward_step(batches, model):
    text = next(batches)
    positions = torch.arange(LENGTH).expand(len(text), -1)
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)

    def loss_of(losses):
        total, count = losses.float().sum(), torch.tensor(losses.numel(), dtype=torch.int)
        return total, count, {"lm loss": torch.stack([total.detach(), count])}

    return model(text[:, :-1], positions, mask, labels=text[:, 1:].contiguous()), loss_of


if __name__ == "__main__":
    run_on_cpu()
    if sys.argv.pop(1) == "ours":
        install(kernels="torch")
    torch.cuda.get_device_properties = lambda *_: MagicMock(major=9)
    args = arguments.parse_and_validate_args()
    dist.init_process_group("gloo")
    parallel_state.initialize_model_parallel(
        args.tensor_model_parallel_size, args.pipeline_model_parallel_size
    )
    tensor_parallel.model_parallel_cuda_manual_seed(args.seed)
    initialize._compile_dependencies = training.set_jit_fusion_options = training.report_memory = MagicMock()
    training.initialize_megatron = lambda **options: initialize.initialize_megatron(True, **options)
    datasets.is_distributed = True
    config = argument_utils.pretrain_cfg_container_from_args(args, argument_utils.gpt_config_from_args(args))
    training.pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step)
