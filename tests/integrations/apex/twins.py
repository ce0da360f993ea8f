"""Two copies of one model: under the adapter, and under DDP with torch's AdamW on FP32 masters."""

import contextlib
import copy
import warnings

import torch
from torch.nn.parallel import DistributedDataParallel

from fp8_distopt.integrations.apex import DistributedFusedAdam
from tests.models import TINY_BUCKETS, loss_of, mlp

HYPER = {"lr": 1e-2, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}
EXACT = {"rtol": 1e-4, "atol": 1e-6}


def groups_of(params):
    params = list(params)
    return [{"params": params[::2], "lr": 2e-2}, {"params": params[1::2], "weight_decay": 0.02}]


def build(module, /, kind=DistributedFusedAdam, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        defaults = HYPER | {"bucket_cap_mb": TINY_BUCKETS, "kernels": "torch"}
        return kind(groups_of(module.parameters()), **defaults | options)


def relative_gap(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


class Twins:
    """`seen(index, master)` is the weight that the reference's forward takes."""

    def __init__(self, weights=torch.float32, seen=None, prepare=None, with_model=False, on="cpu", **options):
        self.model = mlp(depth=2).to(on, weights)
        self.twin = copy.deepcopy(self.model)
        self.params, self._seen = list(self.model.parameters()), seen or (lambda index, master: master)
        self.masters = [p.detach().float().clone().requires_grad_() for p in self.params]
        self.ddp = DistributedDataParallel(self.twin)
        reference = torch.optim.AdamW if options.get("adam_w_mode", True) else torch.optim.Adam
        self.reference = reference(groups_of(self.masters), **HYPER)
        if prepare:
            prepare(self.model)
        self.optimizer = build(self.model, model=self.model if with_model else None, **options)
        self._factor = 1 if options.get("average_grad_sync", True) else self.ddp.process_group.size()
        self._batches = 0
        self._publish()

    def backward(self, context=contextlib.nullcontext, scale=lambda loss: loss):
        self._batches += 1
        with context():
            scale(loss_of(self.model, self._batches)).backward()
        self.twin.zero_grad()
        loss_of(self.ddp, self._batches).backward()
        for master, param in zip(self.masters, self.twin.parameters(), strict=True):
            master.grad = param.grad.float() * self._factor + (0 if master.grad is None else master.grad)

    def step_reference(self):
        self.reference.step()
        self.reference.zero_grad()
        self._publish()

    def train(self, steps=3, no_sync=True):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.backward(self.optimizer.no_sync if no_sync else contextlib.nullcontext)
            self.backward()
            self.optimizer.step()
            self.step_reference()
        return self

    def compare(self, gap=None):
        """Elementwise, or in norm where the gradients or the moments are rounded."""
        for ours, twin, master in zip(self.params, self.twin.parameters(), self.masters, strict=True):
            state, expected = self.optimizer.full_state(ours), self.reference.state[master]
            pairs = [(state[key].float(), expected[key]) for key in ("exp_avg", "exp_avg_sq")]
            pairs += [(state["master"].float(), master.detach()), (ours.detach().float(), twin.float())]
            assert state["step"] == expected["step"]
            for actual, wanted in pairs:
                if gap is None:
                    torch.testing.assert_close(actual, wanted, **EXACT)
                else:
                    assert relative_gap(actual, wanted) < gap

    @torch.no_grad()
    def _publish(self):
        for index, (param, master) in enumerate(zip(self.twin.parameters(), self.masters, strict=True)):
            param.copy_(self._seen(index, master))
