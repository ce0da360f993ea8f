"""Muon on Transformer Engine's FP8 and NVFP4 weights. Of three ranks, one owns neither."""

import pytest
import torch

import fp8_distopt as fd
from tests.integrations.te import support, test_nvfp4
from tests.integrations.te.support import ADAM, Model, on_ranks
from tests.optim.muon.oracle import Pair
from tests.tiers import slow

pytestmark = pytest.mark.integration
NVFP4 = pytest.param("nvfp4", marks=test_nvfp4.pytestmark[1])


@pytest.mark.parametrize("name", ["current", NVFP4, *slow("delayed", "blockwise", "mxfp8")])
@on_ranks(3)
def test_weights_are_the_cast_of_masters_that_follow_torchs_muon(name):
    judge = support.oracle_for(model := Model(name))
    others = dict(judge.masters)
    muon = torch.optim.Muon([others.pop("up.weight"), others.pop("down.weight")], **ADAM)
    judge.optimizer = Pair(muon, torch.optim.AdamW(others.values(), **ADAM), exact=True)
    optimizer = fd.DistributedMuon(model.parameters(), model=model, ns_dtype=torch.float32, **ADAM)
    for step in range(2):
        model(step).backward()
        optimizer.step()
        judge.step()
    support.assert_follows(judge, optimizer.full_state)
    for weight in model.quantized:
        master = optimizer.full_state(weight)["master"]
        if name == "nvfp4":
            test_nvfp4.assert_is_cast_of(weight, master)
        else:
            support.assert_is_cast_of(weight, master, name)
