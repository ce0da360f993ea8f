"""A tiny GPT job on megatron-core, under either optimizer. Only the ranks import this slow module."""

import contextlib
import copy
import dataclasses
import gc
import hashlib
import importlib.util
import queue
import sys
import threading
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core import optimizer as megatron_optimizer
from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads
from megatron.core.distributed.distributed_data_parallel import DistributedDataParallel as MegatronDDP
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_layer_local_spec
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build

from fp8_distopt.integrations import megatron as ours
from fp8_distopt.runtime import devices

VOCABULARY, LENGTH, GLOBAL_BATCH = 64, 16, 8
RESHARDABLE = {
    "distrib_optim_sharding_type": "fully_reshardable",
    "chained_optim_avoid_prefix": True,
    "singleton_local_shards": False,
}


@contextlib.contextmanager
def parallel(tp=1, pp=1, vp=None, cp=1, ep=1, etp=None, instances=1):
    """Initialize Megatron's parallel state, and restore the reused process on exit."""
    gc.collect()  # an earlier job's cycles hold its groups, each with a thread that polls
    before = set(dist.distributed_c10d._world.pg_map)
    forget_auxiliary_losses()
    if te := sys.modules.get("transformer_engine.pytorch.fp8"):
        te.FP8GlobalStateManager.reset()  # it would reduce an earlier job's amaxes over that job's groups
    with ours.run_on_cpu():
        parallel_state.initialize_model_parallel(
            tp,
            pp,
            vp,
            context_parallel_size=cp,
            expert_model_parallel_size=ep,
            expert_tensor_parallel_size=etp,
            num_distributed_optimizer_instances=instances,
        )
        yield
        dist.barrier()
        parallel_state.destroy_model_parallel()
    for group in [group for group in dist.distributed_c10d._world.pg_map if group not in before]:
        dist.destroy_process_group(group)  # in the same order on every rank, as NCCL needs


def forget_auxiliary_losses():
    """Megatron logs them in a global table, whose length is the first model's number of layers."""
    if importlib.util.find_spec(newer := "megatron.core.transformer.moe.moe_logging"):
        importlib.import_module(newer).destroy_moe_metrics_tracker()
    else:
        moe_utils.get_moe_layer_wise_logging_tracker().clear()


class Norm(torch.nn.LayerNorm):
    """Megatron's wrapper of torch's norm refuses sequence parallelism."""

    def __init__(self, config, hidden_size, eps=1e-5):
        super().__init__(hidden_size, eps)
        for param in self.parameters():
            param.sequence_parallel = config.sequence_parallel


class LocalAttention(DotProductAttention):
    """Attends within a rank's own tokens: attention across context-parallel ranks needs a GPU."""

    def __init__(self, config, **kwargs):
        config = copy.copy(config)
        config.context_parallel_size = 1
        super().__init__(config, **kwargs)


def model_config(**changes):
    pp, vp = (
        parallel_state.get_pipeline_model_parallel_world_size(),
        parallel_state.get_virtual_pipeline_model_parallel_world_size(),
    )
    dtype = changes.get("params_dtype", torch.bfloat16)
    settings = {
        "num_layers": 4 if vp else 2,
        "hidden_size": 32,
        "ffn_hidden_size": 64,
        "num_attention_heads": 4,
        "moe_grouped_gemm": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "init_method_std": 0.1,
        "use_cpu_initialization": True,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "tensor_model_parallel_size": parallel_state.get_tensor_model_parallel_world_size(),
        "pipeline_model_parallel_size": pp,
        "virtual_pipeline_model_parallel_size": vp,
        "context_parallel_size": parallel_state.get_context_parallel_world_size(),
        "expert_model_parallel_size": parallel_state.get_expert_model_parallel_world_size(),
        "expert_tensor_parallel_size": parallel_state.get_expert_tensor_parallel_world_size(),
        # Batched sends of the interleaved schedule pair up wrongly on gloo.
        "overlap_p2p_comm": bool(vp),
        "deallocate_pipeline_outputs": True,
        "batch_p2p_comm": not vp,
    }
    return TransformerConfig(**settings | changes)


def _local_layers(config, vp_stage):
    experts = {"num_experts": config.num_moe_experts, "moe_grouped_gemm": config.moe_grouped_gemm}
    layer = get_gpt_layer_local_spec(**experts, qk_layernorm=config.qk_layernorm)
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = Norm
    attention = layer.submodules.self_attention.submodules
    attention.core_attention = LocalAttention
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = Norm
    return TransformerBlockSubmodules([layer] * get_num_layers_to_build(config, vp_stage), Norm)


def build_chunks(config, tied=True, seed=0, te=False, positions="learned_absolute"):
    chunks = []
    for stage in range(config.virtual_pipeline_model_parallel_size or 1):
        vp_stage = stage if config.virtual_pipeline_model_parallel_size else None
        own_seed = seed + 10 * stage + parallel_state.get_pipeline_model_parallel_rank()
        torch.default_generator.manual_seed(own_seed)  # a router starts on the CPU, even with a GPU
        tensor_parallel.model_parallel_cuda_manual_seed(own_seed)
        model = GPTModel(
            config,
            get_gpt_decoder_block_spec(config, True, vp_stage=vp_stage)
            if te
            else _local_layers(config, vp_stage),
            VOCABULARY,
            LENGTH + 1,  # one position's gradient is always zero
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=vp_stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=vp_stage),
            share_embeddings_and_output_weights=tied,
            position_embedding_type=positions,
            vp_stage=vp_stage,
        )
        if te and devices.device_count("cuda"):
            model.cuda()
        chunks.append(Float16Module(config, model) if config.bf16 or config.fp16 else model)
    return chunks


class Job:
    """`side` is "ours" or "megatron". `model`, `ddp` and `adam` change Megatron's three configs.

    `muon` is a dict of `muon_*` settings, without that prefix, and selects Muon.
    `te=True` takes Transformer Engine's layers. They need the ranks of the `forks` fixture, which have the
    stand-in, or else GPUs and `real_te.prepare()`.
    """

    def __init__(
        self,
        side,
        model=(),
        ddp=(),
        adam=(),
        muon=None,
        fp8=None,
        tied=True,
        seed=0,
        te=False,
        positions="learned_absolute",
        **our_options,
    ):
        self.side, self.steps = side, 0
        self.config = config = model_config(**{"use_cpu_initialization": not te} | dict(model))
        chunks = build_chunks(config, tied, seed, te, positions)
        ddp_settings = {
            "use_distributed_optimizer": True,
            "grad_reduce_in_fp32": True,
            "overlap_grad_reduce": side == "ours",
            "overlap_param_gather": side == "ours",
            "bucket_size": 3000,
        }
        self.ddp_config = DistributedDataParallelConfig(**ddp_settings | dict(ddp))
        settings = {"lr": 1e-2, "min_lr": 1e-3, "weight_decay": 0.1, "adam_beta2": 0.95, "clip_grad": 0.5}
        settings |= {"use_distributed_optimizer": True, "bf16": config.bf16, "fp16": config.fp16}
        adam_config = megatron_optimizer.OptimizerConfig(**settings | dict(adam))
        if muon is not None:  # not through the constructor, whose older releases lack some
            vars(adam_config).update(
                {f"muon_{name}": value for name, value in muon.items()}, optimizer="muon"
            )
        if side == "ours":
            chunks = [chunk if fp8 is None else ours.convert_to_fp8(chunk, **fp8) for chunk in chunks]
            self.chunks = [ours.DistributedDataParallel(config, self.ddp_config, chunk) for chunk in chunks]
            self.optimizer = ours.get_megatron_optimizer(
                adam_config, self.chunks, **{"kernels": "torch"} | our_options
            )
        else:
            self.chunks = [MegatronDDP(config, self.ddp_config, _deferring_only_last(c)) for c in chunks]
            self.optimizer = megatron_optimizer.get_megatron_optimizer(adam_config, self.chunks)
        self.scheduler = OptimizerParamScheduler(
            self.optimizer, 1e-3, 1e-2, 1e-3, 2, 20, "cosine", 0.1, 0.1, 20, "constant"
        )
        self._connect_schedule()

    def _connect_schedule(self):
        def each(method):
            methods = [getattr(chunk, method) for chunk in self.chunks]
            return methods if len(methods) > 1 else methods[0]

        config = self.config
        config.finalize_model_grads_func = finalize_model_grads
        config.grad_scale_func = self.optimizer.scale_loss
        if self.ddp_config.overlap_grad_reduce:
            config.no_sync_func = each("no_sync")
        if self.ddp_config.align_param_gather:
            config.grad_sync_func, config.param_sync_func = each("start_grad_sync"), each("start_param_sync")

    @property
    def device(self):
        return torch.device(torch.cuda.current_device() if dist.get_backend() == "nccl" else "cpu")

    def backward(self, forward_only=False):
        """Return the global batch's mean loss."""
        data_ranks = parallel_state.get_data_parallel_world_size()
        generator = torch.Generator().manual_seed(self.steps)
        starts = torch.randint(VOCABULARY, (GLOBAL_BATCH, 1), generator=generator)
        text = ((starts + 3 * torch.arange(LENGTH + 1)) % VOCABULARY).to(self.device)
        # With fewer than four microbatches, an interleaved schedule would be all warm-up.
        count = 4 if len(self.chunks) > 1 else 2
        own = text.chunk(data_ranks)[parallel_state.get_data_parallel_rank()].chunk(count)
        iterators = [iter(own) for _ in self.chunks]
        results = get_forward_backward_func()(
            forward_step_func=self._forward,
            data_iterator=iterators if len(iterators) > 1 else iterators[0],
            model=self.chunks,
            num_microbatches=len(own),
            seq_length=LENGTH,
            micro_batch_size=len(own[0]),
            forward_only=forward_only,
        )
        totals = torch.tensor([sum(result["loss"] for result in results), len(results)], dtype=torch.float64)
        dist.all_reduce(totals := totals.to(self.device))
        return (totals[0] / totals[1]).item()

    def _forward(self, iterator, model):
        text = next(iterator)
        positions = torch.arange(LENGTH, device=self.device).expand(len(text), -1)
        tokens, labels, positions = (
            part.chunk(self.config.context_parallel_size, dim=1)[parallel_state.get_context_parallel_rank()]
            for part in (text[:, :-1], text[:, 1:], positions)
        )
        length = tokens.shape[1]
        mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=self.device).triu(1)

        def loss_of(losses):
            report = {"loss": losses.float().mean().item()}
            if not self.config.calculate_per_token_loss:
                return losses.float().mean(), report
            counted = losses.float()[labels % 5 > 0]  # so that microbatches have different counts
            return counted.sum(), torch.tensor(len(counted), dtype=torch.int), report

        return model(tokens, positions, mask, labels=labels.contiguous()), loss_of

    def clear(self):
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()

    def step(self):
        """Return the loss, and what the optimizer's step returned."""
        self.clear()
        loss = self.backward()
        success, norm, zeros = self.optimizer.step()
        self.steps += 1
        if success:
            self.scheduler.step(1)
        return loss, success, None if norm is None else float(norm), zeros

    def train(self, steps):
        return [self.step() for _ in range(steps)]

    def named_parameters(self):
        for number, chunk in enumerate(self.chunks):
            yield from ((f"{number}.{name}", param) for name, param in chunk.named_parameters())

    def sharded_state(self, is_loading, metadata):
        metadata["dp_cp_group"] = parallel_state.get_data_parallel_group(with_context_parallel=True)
        state = {
            f"model{n}": c.module.sharded_state_dict(metadata=metadata) for n, c in enumerate(self.chunks)
        }
        state["optimizer"] = self.optimizer.sharded_state_dict(state, is_loading, metadata=metadata)
        del metadata["dp_cp_group"]
        return state

    def save(self, folder, metadata=RESHARDABLE):
        metadata = dict(metadata)
        state = self.sharded_state(False, metadata)
        state |= {"scheduler": self.scheduler.state_dict(), "steps": self.steps}
        with _writing_from_threads():
            dist_checkpointing.save(state, str(folder), content_metadata=metadata)

    def load(self, folder):
        links = self.optimizer.chained_optimizers if megatron_optimizer.USING_PYTORCH_OPTIMIZER else []
        for link in links:
            _let_torch_adam_load(link)
        metadata = dist_checkpointing.load_content_metadata(str(folder))
        state = dist_checkpointing.load(self.sharded_state(True, metadata), str(folder))
        for number, chunk in enumerate(self.chunks):
            chunk.load_state_dict(state[f"model{number}"])
        self.optimizer.load_state_dict(state["optimizer"])
        for link in links:  # Megatron gives all parameters one tensor, which torch would count up for each
            for own in link.optimizer.state.values():
                own["step"] = own["step"].clone()
        self.scheduler.load_state_dict(state["scheduler"])
        self.steps = state["steps"]


def _deferring_only_last(chunk):
    for layer in chunk.modules():
        if isinstance(layer, tensor_parallel.ColumnParallelLinear) and layer.grad_output_buffer is None:
            layer.config = dataclasses.replace(layer.config, defer_embedding_wgrad_compute=False)
    return chunk


def _let_torch_adam_load(link):
    """Megatron's load is written for Apex's and Transformer Engine's Adam, whose state has no "step"."""
    adam, write = link.optimizer, link._set_main_param_and_optimizer_states
    for param in (param for group in adam.param_groups for param in group["params"]):
        zeros = {key: torch.zeros_like(param) for key in ("exp_avg", "exp_avg_sq")}
        adam.state[param] = {"step": torch.tensor(0.0), **zeros}
    link._set_main_param_and_optimizer_states = lambda param, tensors: write(
        param, tensors | {"step": next(iter(adam.state.values()))["step"]}
    )


@contextlib.contextmanager
def _writing_from_threads():
    """Megatron starts a manager process, and in 0.16 forks its writers. A daemon may do neither."""
    name = f"{dist_checkpointing.__name__}.strategies.filesystem_async"  # 0.16 imports it on first use
    filesystem_async = importlib.import_module(name) if importlib.util.find_spec(name) else ModuleType(name)
    threads = SimpleNamespace(Process=threading.Thread, Queue=queue.Queue, JoinableQueue=queue.Queue)
    with (
        patch.object(filesystem_async, "mp", SimpleNamespace(get_context=lambda _: threads), create=True),
        patch.object(filesystem_async, "_get_write_results_queue", queue.Queue, create=True),
        patch.object(filesystem_async, "get_write_results_queue", queue.Queue, create=True),
    ):
        yield


def digest(*tensors):
    raw = (tensor.detach().reshape(-1).clone().view(torch.uint8).numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(b"".join(raw)).hexdigest()


gc.freeze()  # so that each job's collection does not walk all of Megatron
