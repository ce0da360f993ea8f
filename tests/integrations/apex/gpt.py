"""A megatron-core GPT, trained with the calls that NeMo 1.x makes. Only the ranks import this slow module."""

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values

from tests.integrations.apex.twins import HYPER, build, groups_of
from tests.integrations.megatron import jobs

MAX_NORM = 0.5


class NemoJob(jobs.Job):
    """With `kind=None`, torch's AdamW on gradients that it all-reduces itself."""

    def __init__(self, kind, seed=0):
        self.config = config = jobs.model_config(params_dtype=torch.float32)
        self.chunks, self.steps, self.kind = jobs.build_chunks(config, seed=seed), 0, kind
        self.model = torch.nn.ModuleList(self.chunks)
        self.params = list(self.model.parameters())
        pipelined = config.pipeline_model_parallel_size > 1
        self.tied = [p for p in self.params if pipelined and getattr(p, "shared_embedding", False)]
        if kind is None:
            self.optimizer = torch.optim.AdamW(groups_of(self.params), **HYPER)
            return
        for param in self.tied:
            param._disable_overlap_grad_sync = True
        self.optimizer = optimizer = build(
            self.model, kind, contiguous_grad_buffer=True, overlap_param_sync=True
        )
        for chunk in reversed(self.chunks):
            optimizer.init_params_bucket(chunk.parameters())
        config.no_sync_func, config.grad_sync_func = optimizer.no_sync, optimizer.try_grad_sync
        config.param_sync_func = optimizer._try_start_bucket_param_sync

    def step(self):
        """Return the norm."""
        self.optimizer.zero_grad()
        self.backward()
        for param in self.tied:
            grad = param.main_grad if self.kind else param.grad
            dist.all_reduce(grad, group=parallel_state.get_embedding_group())
        counted = [param for param in self.params if not getattr(param, "shared", False)]
        norm = self.optimizer.clip_grad_norm(MAX_NORM, counted) if self.kind else self._clip(counted)
        self.optimizer.step()
        self.steps += 1
        return norm

    def save(self, folder):
        """Return the optimizer's keys."""
        state = self._state()
        keys = {value.key for value in nested_values(state["optimizer"]) if hasattr(value, "key")}
        with jobs._writing_from_threads():
            dist_checkpointing.save(state, folder)
        return keys

    def load(self, folder):
        state = dist_checkpointing.load(self._state(), folder)
        self.optimizer.load_state_dict(state["optimizer"])  # which sets the weights too
        self.steps = self.optimizer.state["step"]

    def _state(self):
        metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
        state = {f"model{n}": c.sharded_state_dict(metadata=metadata) for n, c in enumerate(self.chunks)}
        return {"optimizer": self.optimizer.sharded_state_dict(state)}

    def _clip(self, counted):
        group = parallel_state.get_data_parallel_group()
        for param in self.params:
            dist.all_reduce(param.grad.div_(group.size()), group=group)
        squares = sum(param.grad.square().sum() for param in counted) / group.size()
        dist.all_reduce(squares)
        torch.nn.utils.clip_grads_with_norm_(self.params, MAX_NORM, squares.sqrt())
        return squares.sqrt()
