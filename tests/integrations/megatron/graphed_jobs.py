"""The tiny GPT job under CUDA graphs, through Megatron's own graph runners: real on a GPU, else recorded."""

import dataclasses
import functools
import gc
import math
import os
from unittest.mock import patch

import torch
import torch.distributed as dist
from megatron.core import num_microbatches_calculator, parallel_state, tensor_parallel
from megatron.core.full_cuda_graph import FullCudaGraphWrapper
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig, cuda_graphs

from fp8_distopt.runtime import devices
from tests.integrations.megatron import jobs, real_te
from tests.integrations.megatron.jobs import GLOBAL_BATCH, LENGTH, VOCABULARY
from tests.stack import graphs

WARM_UP, REPLAYS, NAN_STEP = 2, 5, 4
FIELDS = {field.name for field in dataclasses.fields(TransformerConfig)}
SCOPE = "cuda_graph_modules" if "cuda_graph_modules" in FIELDS else "cuda_graph_scope"  # renamed in 0.18


def settings_for(impl, scope=None):
    if impl == "full_iteration" and SCOPE == "cuda_graph_scope":
        impl, scope = "local", [impl]
    return {"cuda_graph_impl": impl, "cuda_graph_warmup_steps": WARM_UP} | ({SCOPE: scope} if scope else {})


class GraphedJob(jobs.Job):
    """One rank's loss is NaN in step `NAN_STEP`. With `captures_step`, the step is a graph too."""

    def __init__(
        self,
        impl,
        side="ours",
        scope=None,
        captures_step=False,
        skips_above=None,
        model=(),
        adam=(),
        **options,
    ):
        self.impl, self.captures_step = impl, captures_step
        tensor_parallel.random.initialize_rng_tracker(
            use_te_rng_tracker=options.get("te", False), use_cudagraphable_rng=True, force_reset=True
        )
        if captures_step and hasattr(jobs.megatron_optimizer.OptimizerConfig, "optimizer_cuda_graph"):
            adam = dict(adam) | {"optimizer_cuda_graph": True}
        model = settings_for(impl, scope) | dict(model)
        super().__init__(side, model, adam={"log_num_zeros_in_grad": True} | dict(adam), **options)
        if skips_above is not None:  # not through the config, whose older releases lack it
            self.optimizer.config.grad_norm_skip_threshold = skips_above
        self.count = 4 if len(self.chunks) > 1 else 2
        self.size = GLOBAL_BATCH // parallel_state.get_data_parallel_world_size() // self.count
        num_microbatches_calculator.reconfigure_num_microbatches_calculator(
            rank=dist.get_rank(),
            rampup_batch_size=None,
            global_batch_size=GLOBAL_BATCH,
            micro_batch_size=self.size,
            data_parallel_size=parallel_state.get_data_parallel_world_size(),
        )
        self.run_schedule = get_forward_backward_func()
        if impl == "full_iteration":
            self.run_schedule = FullCudaGraphWrapper(self.run_schedule, WARM_UP)
        self.mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=self.device).triu(1)
        self.positions = torch.arange(LENGTH, device=self.device).expand(self.size, -1)

    def backward(self, forward_only=False):
        """Return this rank's losses, one for each micro-batch."""
        generator = torch.Generator().manual_seed(self.steps)
        starts = torch.randint(VOCABULARY, (GLOBAL_BATCH, 1), generator=generator)
        text = ((starts + 3 * torch.arange(LENGTH + 1)) % VOCABULARY).to(self.device)
        rank = parallel_state.get_data_parallel_rank()
        is_spoiled = self.steps == NAN_STEP and rank == 0 and not forward_only
        factor = torch.tensor(math.nan if is_spoiled else 1.0, device=self.device)
        own = text.chunk(parallel_state.get_data_parallel_world_size())[rank].chunk(self.count)
        iterators = [iter([{"text": part, "factor": factor} for part in own]) for _ in self.chunks]
        with torch.set_grad_enabled(not forward_only):
            results = self.run_schedule(
                forward_step_func=self._forward,
                data_iterator=iterators if len(iterators) > 1 else iterators[0],
                model=self.chunks,
                num_microbatches=self.count,
                seq_length=LENGTH,
                micro_batch_size=self.size,
                forward_only=forward_only,
            )
        return [result["loss"].item() for result in results]

    def _forward(self, iterator, model, return_schedule_plan=False):
        batch = next(iterator)
        labels = batch["text"][:, 1:].contiguous()

        def loss_of(losses):
            report = {"loss": losses.detach().float().mean()}
            if not self.config.calculate_per_token_loss:
                return losses.float().mean() * batch["factor"], report
            counted = labels % 5 > 0  # so that each step has its own count
            return (losses.float() * counted).sum() * batch["factor"], counted.sum().int(), report

        forward = model.build_schedule_plan if return_schedule_plan else model
        return forward(batch["text"][:, :-1], self.positions, self.mask.clone(), labels=labels), loss_of

    def step(self):
        if self.steps == WARM_UP and self.impl == "transformer_engine":
            self.capture_layers()
        if self.steps == WARM_UP and self.captures_step:
            self.optimizer.step = functools.partial(self._replay_step, self.optimizer.step, [])
        return super().step()

    def capture_layers(self):
        helper = cuda_graphs.TECudaGraphHelper(self.chunks, self.config, LENGTH, self.size, [self.optimizer])
        for chunk in self.chunks:
            chunk.disable_forward_pre_hook(param_sync=False)
        helper.create_cudagraphs()
        for chunk in self.chunks:
            chunk.enable_forward_pre_hook()
        helper.cuda_graph_set_manual_hooks()

    def _replay_step(self, step, captured):
        """As Megatron's `OptimizerCudaGraphWrapper`, which 0.16 lacks."""
        if not captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                captured += graph, step()
        captured[0].replay()
        return captured[1]

    def state(self):
        """Return digests of each parameter's weights and state."""
        return {
            name: jobs.digest(
                param.detach().float().cpu(), *(t.cpu() for t in self.optimizer.full_state(param).values())
            )
            for name, param in self.named_parameters()
        }


def prepare():
    """It changes the process for good."""
    if devices.device_count("cuda"):
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
    else:
        graphs.install()
    if pool := getattr(cuda_graphs, "TensorReusePool", None):
        # Up to 0.18 it reuses the first layer's input buffer before that layer's backward has read it.
        pool.insert = lambda self, tensor: None


def history(impl, parallel=(), evaluates=False, plant=None, **options):
    """Train, and return all that must not depend on the graphs, and how many times they were replayed.

    `plant(job, step)` runs before each step.
    """
    prepare()
    if options.get("te") and devices.device_count("cuda"):
        real_te.prepare()
    replay = torch.cuda.CUDAGraph.replay
    with jobs.parallel(**dict(parallel)), patch.object(torch.cuda.CUDAGraph, "replay", autospec=True) as spy:
        spy.side_effect = replay
        job, steps = GraphedJob(impl, **options), []
        for step in range(WARM_UP + REPLAYS):
            if plant is not None:
                plant(job, step)
            steps.append(job.step())
            if evaluates:
                steps.append(job.backward(forward_only=True))
        counts = job.optimizer.skipped_steps, job.optimizer.optimizer.steps
        result = {"steps": repr(steps), "counts": counts, "state": job.state()}, spy.call_count  # NaN != NaN
        # A graph keeps its NCCL communicators from closing.
        for graph in {call.args[0] for call in spy.call_args_list}:
            graph.reset()
        spy.reset_mock()
        FullCudaGraphWrapper.cuda_graph.update(training=None, validation=None)
        cuda_graphs.delete_cuda_graphs()
        del job
        gc.collect()
    return result
