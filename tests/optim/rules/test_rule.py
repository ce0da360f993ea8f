"""The edges of the update-rule seam."""

import pytest
import torch
from torch import nn

import fp8_distopt as fd
from fp8_distopt.optim.optimizer import DistributedOptimizer
from fp8_distopt.optim.rules.adamw import AdamW
from tests.optim.rules.test_sgd import SETTINGS, Sgd

ADAMW = {"lr": 0.01, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1}


def test_groups_with_different_rules_share_one_norm_and_one_state_dict():
    rules = {"sgd": Sgd, "adamw": AdamW}

    def build(first, second):
        groups = [{"params": [first], "algorithm": "sgd", **SETTINGS}, {"params": [second], **ADAMW}]
        return DistributedOptimizer(
            groups, lambda group: rules[group["algorithm"]](), {"algorithm": "adamw"}, max_grad_norm=1.0
        )

    ours = [nn.Parameter(torch.randn(size)) for size in (300, 5)]
    theirs = [nn.Parameter(param.detach().clone()) for param in ours]
    references = torch.optim.SGD(theirs[:1], **SETTINGS), torch.optim.AdamW(theirs[1:], **ADAMW)
    optimizer = build(*ours)
    for _ in range(3):
        for params in (ours, theirs):
            sum(param.pow(4).sum() for param in params).backward()
        norm = nn.utils.clip_grad_norm_(theirs, 1.0)
        for each in (optimizer, *references):
            each.step()
            each.zero_grad()
        torch.testing.assert_close(optimizer.grad_norm, norm)
        saved, optimizer = optimizer.full_state_dict(), build(*ours)
        optimizer.load_state_dict(saved)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("kind", ["checkpoint", "state_dict", "full_state_dict"])
def test_another_rules_state_is_refused(tmp_path, kind):
    model = nn.Linear(4, 4)
    adam = fd.DistributedAdam([{"params": model.parameters(), "momentum": 0.9}])
    fd.save_checkpoint(tmp_path / "adam", model, adam)
    saved = None if kind == "checkpoint" else getattr(adam, kind)()
    sgd = DistributedOptimizer(model.parameters(), Sgd(), SETTINGS)
    with pytest.raises(fd.DistOptError, match="has no 'momentum_buffer'"):
        fd.load_checkpoint(tmp_path / "adam", model, sgd) if saved is None else sgd.load_state_dict(saved)
