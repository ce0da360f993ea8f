import gc
import io
import os
import sys

import pytest
import torch
from torch import nn

import fp8_distopt as fd
from fp8_distopt.bench.workers import bytes_held
from fp8_distopt.runtime import allocation
from tests import warm

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems use torch's allocator")
CPU = torch.device("cpu")


def test_a_large_buffer_is_aligned_zeroed_and_returned_to_the_system():
    before = bytes_held(CPU)
    buffer = allocation.zeros(2**12, 2**12 + 1, dtype=torch.bfloat16, device=CPU)
    assert buffer.shape == (2**12, 2**12 + 1) and buffer.data_ptr() % allocation.HUGE_PAGE == 0
    view = buffer[-1]
    del buffer
    gc.collect()
    assert not view.any() and bytes_held(CPU) - before > 2**24
    held = bytes_held(CPU)
    del view
    assert held - bytes_held(CPU) > 2**24


def write_in_a_child():
    buffer = allocation.zeros(2**22, dtype=torch.uint8, device=CPU)
    if not (child := os.fork()):
        buffer.numpy()[:] = 1
        os._exit(0)
    os.waitpid(child, 0)
    sys.exit(int(buffer.max()))


def test_a_forked_worker_cannot_write_to_its_parents_buffer():
    process = warm.start(write_in_a_child)
    process.join()
    assert process.exitcode == 0


def test_weights_in_a_mapped_buffer_train_save_and_outlive_their_optimizer():
    ours, theirs = (nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 8)) for _ in range(2))
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(2, 1024)
    for model, kind in ((ours, fd.DistributedAdam), (theirs, torch.optim.AdamW)):
        optimizer = kind(model.parameters())
        model(x).sum().backward()
        optimizer.step()
    del optimizer
    gc.collect()
    torch.save(ours.state_dict(), file := io.BytesIO())
    file.seek(0)
    torch.testing.assert_close(torch.load(file), theirs.state_dict())
    torch.testing.assert_close(ours.share_memory().state_dict(), theirs.state_dict())


def test_transient_memory_is_reused_only_after_its_last_view_is_gone():
    def take():
        return allocation.transient(1024, 1024, dtype=torch.float32, device=CPU)

    row = take().fill_(1)[0].numpy()
    address, others = row.ctypes.data, [take().fill_(2) for _ in range(3)]
    assert (row == 1).all() and len({address, *(other.data_ptr() for other in others)}) == 4
    del row
    assert take().data_ptr() == address


def test_cached_memory_is_bounded():
    before = bytes_held(CPU)
    for rows in range(1024, 1064):
        allocation.transient(rows, 1024, dtype=torch.float32, device=CPU).zero_()
    assert bytes_held(CPU) - before < 2**26
