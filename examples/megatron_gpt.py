"""Train megatron-core's GPTModel with FP8 weights, on GPUs or on the CPU.

torchrun --nproc-per-node 4 examples/megatron_gpt.py --tp 2 --pp 2 --save runs/megatron
torchrun --nproc-per-node 2 examples/megatron_gpt.py --pp 2 --load runs/megatron
"""

import argparse
import os

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

# These replace Megatron's DistributedDataParallel and get_megatron_optimizer.
from fp8_distopt.integrations.megatron import DistributedDataParallel, get_megatron_optimizer, run_on_cpu

VOCABULARY, LENGTH, MICRO_BATCH, MICRO_BATCHES = 64, 16, 4, 2


def build_model(tp: int, pp: int) -> DistributedDataParallel:
    config = TransformerConfig(
        num_layers=2,
        hidden_size=64,
        num_attention_heads=4,
        bf16=True,
        params_dtype=torch.bfloat16,
        pipeline_dtype=torch.bfloat16,
        fp8="hybrid",  # DistributedDataParallel converts the linear layers to FP8
        fp8_recipe="tensorwise",
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        use_cpu_initialization=True,
        finalize_model_grads_func=finalize_model_grads,
    )
    gpt = GPTModel(
        config,
        get_gpt_layer_local_spec(),
        VOCABULARY,
        LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        share_embeddings_and_output_weights=True,
    )
    ddp_config = DistributedDataParallelConfig(
        use_distributed_optimizer=True, overlap_grad_reduce=True, overlap_param_gather=True
    )
    model = DistributedDataParallel(config, ddp_config, Float16Module(config, gpt))
    config.no_sync_func = model.no_sync
    return model


def batches():
    """Yield sequences that count in threes. All ranks of one model replica get the same batches."""
    generator = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
    while True:
        starts = torch.randint(VOCABULARY, (MICRO_BATCH, 1), generator=generator)
        yield ((starts + 3 * torch.arange(LENGTH + 1)) % VOCABULARY).cuda()


def forward_step(data, model):
    text = next(data)
    positions = torch.arange(LENGTH, device=text.device).expand(MICRO_BATCH, -1)
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=text.device).triu(1)
    losses = model(text[:, :-1], positions, mask, labels=text[:, 1:].contiguous())
    return losses, lambda losses: (losses.float().mean(), {"loss": losses.detach().float().mean()})


def sharded_state(model, optimizer, is_loading: bool) -> dict:
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    state = {"model": model.module.sharded_state_dict(metadata=metadata)}
    return state | {"optimizer": optimizer.sharded_state_dict(state, is_loading, metadata)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--pp", type=int, default=1)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--precision", default="balanced")
    parser.add_argument("--load", help="a checkpoint directory, saved with any parallel layout")
    parser.add_argument("--save", help="an empty or new directory for the checkpoint")
    args = parser.parse_args()

    run_on_cpu()  # does nothing on a machine with a GPU
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    parallel_state.initialize_model_parallel(args.tp, args.pp)
    torch.manual_seed(parallel_state.get_pipeline_model_parallel_rank())
    tensor_parallel.model_parallel_cuda_manual_seed(parallel_state.get_pipeline_model_parallel_rank())

    model = build_model(args.tp, args.pp)
    config = OptimizerConfig(lr=1e-2, weight_decay=0.0, bf16=True, use_distributed_optimizer=True)
    optimizer = get_megatron_optimizer(config, [model], precision=args.precision)
    if args.load:
        state = dist_checkpointing.load(sharded_state(model, optimizer, is_loading=True), args.load)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    data = batches()
    for step in range(args.steps):
        model.zero_grad_buffer()
        reports = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=data,
            model=model,
            num_microbatches=MICRO_BATCHES,
            seq_length=LENGTH,
            micro_batch_size=MICRO_BATCH,
        )
        _, grad_norm, _ = optimizer.step()
        if dist.get_rank() == dist.get_world_size() - 1:  # only the last pipeline stage has the loss
            print(f"step {step:2}  norm {grad_norm:.3f}  loss {reports[-1]['loss']:.3f}")

    if args.save:
        os.makedirs(args.save, exist_ok=True)
        dist_checkpointing.save(sharded_state(model, optimizer, is_loading=False), args.save)
    optimizer.wait_for_params()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
