"""Reads either optimizer's state, and saves a job as `--ckpt-format torch` does. Only ranks import it."""

import contextlib
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from tests.integrations.megatron import jobs

KEYS = {"param": "master", "exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"}
DEFAULT_LAYOUT = jobs.RESHARDABLE | {"distrib_optim_sharding_type": "dp_reshardable"}


def state_of(job):
    """Return a digest of each parameter's whole state, under keys that hold at any data-parallel size."""
    found = {}
    for name, param in job.named_parameters():
        if param.requires_grad:
            state = job.optimizer.full_state(param) if job.side == "ours" else _megatrons_state(job, param)
            found[(*_place(), name)] = jobs.digest(*(state[key] for key in KEYS.values())), int(state["step"])
    return found


def _place():
    return (
        parallel_state.get_tensor_model_parallel_rank(),
        parallel_state.get_pipeline_model_parallel_rank(),
        parallel_state.get_expert_model_parallel_rank(),
    )


def _megatrons_state(job, param):
    link = next(link for link in job.optimizer.chained_optimizers if _holds(link, param))
    counters = (*link.optimizer.state.values(), *link.optimizer.param_groups)  # torch's Adam, or a fused one
    step = {"step": max(int(counter.get("step", 0)) for counter in counters)}
    if not hasattr(link, "buffers"):
        main = getattr(param, "main_param", param)
        return {"master": main} | link.optimizer.state[main] | step
    whole = {key: torch.zeros(param.numel()) for key in KEYS.values()}
    if param in link.model_param_gbuf_map:
        own, span = link._get_main_param_and_optimizer_states(param), link._get_model_param_range_map(param)
        elements = slice(span["param"].start, span["param"].end)
        if own["param"].dtype == torch.int16:
            high_bits = param.detach().view(-1)[elements].float().view(torch.int32)
            own["param"] = (high_bits + own["param"]).view(torch.float32)
        for theirs, key in KEYS.items():
            whole[key][elements] = own[theirs].detach()
    for tensor in whole.values():
        dist.all_reduce(tensor.view(torch.int32), group=link.data_parallel_group)
    return whole | step


def _holds(link, param):
    if hasattr(link, "buffers"):
        return any(param in buffer.param_index_map for buffer in link.buffers)
    return getattr(param, "main_param", param) in link.optimizer.state


def _files(folder):
    own = Path(folder, "mp_rank_{}_{}_{}".format(*_place()))
    own.mkdir(exist_ok=True)
    return own / "model_optim_rng.pt", own / "distrib_optim.pt"


def save_as_torch(job, folder):
    """Make the calls of Megatron-LM's `save_checkpoint`, on the same ranks."""
    model_file, parameter_file = _files(folder)
    is_distributed = job.ddp_config.use_distributed_optimizer
    if job.side == "ours":
        job.optimizer.wait_for_params()
    if is_distributed:
        job.optimizer.save_parameter_state(str(parameter_file))
    # As install() does.
    with job.optimizer.checkpointer.torch_format() if job.side == "ours" else contextlib.nullcontext():
        if parallel_state.get_expert_data_parallel_rank() == 0:
            state = {"optimizer": job.optimizer.state_dict(), "scheduler": job.scheduler.state_dict()}
            models = [chunk.state_dict_for_save_checkpoint() for chunk in job.chunks]
            torch.save(state | {"models": models, "steps": job.steps}, model_file)
    dist.barrier()


def load_as_torch(job, folder):
    model_file, parameter_file = _files(folder)
    is_distributed = job.ddp_config.use_distributed_optimizer
    links = job.optimizer.chained_optimizers if is_distributed else ()
    for link in links:
        jobs._let_torch_adam_load(link)
    state = torch.load(model_file, weights_only=True)
    for chunk, saved in zip(job.chunks, state["models"], strict=True):
        chunk.load_state_dict(saved)
    job.optimizer.load_state_dict(state["optimizer"])
    if is_distributed:
        with torch.no_grad():
            job.optimizer.load_parameter_state(str(parameter_file), update_legacy_format=False)
    for link in links:
        for own in link.optimizer.state.values():
            own["step"] = own["step"].clone()
    job.scheduler.load_state_dict(state["scheduler"])
    job.steps = state["steps"]
