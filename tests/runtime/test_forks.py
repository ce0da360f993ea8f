"""A converted model works in a forked child, whatever its parent was doing at the fork."""

import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import fp8_distopt as fd
from fp8_distopt.runtime import forks
from tests.models import build, mlp, train
from tests.warm import REPOSITORY

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(), reason="these libraries do not survive a fork"
)


def in_child(function):
    """Return the tensor that `function` gives in a forked child, or its error message."""

    def report():
        try:
            theirs.send(function().detach().numpy())
        except Exception as error:
            theirs.send(repr(error))

    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=report)
    child.start()
    theirs.close()
    try:
        assert ours.poll(120), "the child hangs"
        result = ours.recv()
    finally:
        child.kill()
        child.join()
    return result if isinstance(result, str) else torch.from_numpy(result)


def fork_while_training(recipe):
    """The sizes are large enough for torch to use its threads too."""
    model, x = fd.convert_to_fp8(nn.Linear(256, 256), recipe), torch.randn(256, 256)
    optimizer = fd.DistributedAdam(model.parameters(), model=model)
    model(x).sum().backward()
    optimizer.step()
    expected = model(x).detach()
    loader = DataLoader([x], None, collate_fn=lambda x: model(x).detach(), num_workers=1, timeout=120)
    torch.testing.assert_close(next(iter(loader)), expected)

    def edit():
        model.weight.data.mul_(2)
        return torch.stack([model.weight.dequantize(), model(x), in_child(lambda: model(x))])

    def keep_casting():
        while not done.is_set():
            other(x)

    other, done = fd.convert_to_fp8(nn.Linear(256, 256), recipe), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        casting = pool.submit(keep_casting)
        try:
            edits = [in_child(edit) for _ in range(3)]
        finally:
            done.set()
        casting.result()
    doubled = (2 * expected - model.bias).detach()
    for edited in edits:
        torch.testing.assert_close(edited, torch.stack([2 * model.weight.dequantize(), doubled, doubled]))
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize(
    ("recipe", "layer"),
    [
        ("current", "default"),
        pytest.param("mxfp8", "default", marks=pytest.mark.slow),
        pytest.param("current", "workqueue", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_a_child_of_a_process_with_threads_calls_reads_and_edits_a_model(recipe, layer):
    environment = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
    environment |= {"FP8_DISTOPT_KERNELS": "numba", "NUMBA_THREADING_LAYER": layer}
    program = f"from tests.runtime.test_forks import *; fork_while_training({recipe!r})"
    subprocess.run([sys.executable, "-c", program], env=environment, cwd=REPOSITORY, check=True, timeout=500)


def fork_after_a_step(from_a_thread):
    os.environ["FP8_DISTOPT_KERNELS"], before = "torch", os.environ.get("FP8_DISTOPT_KERNELS", "")
    multiprocessing.current_process().daemon = False  # multiprocessing lets no daemon have children
    try:
        (model, optimizer), x = build(mlp), torch.ones(4, 32)
        for step in range(2):  # the second shows that the ranks still train together
            train(model, optimizer, 1, step)
            with ThreadPoolExecutor(1) as pool:
                call = (lambda *job: pool.submit(*job).result()) if from_a_thread else (lambda f, a: f(a))
                output = call(in_child, lambda: model(x)) if dist.get_rank() == step else None
            assert output is None or torch.equal(output, model(x))
    finally:
        os.environ["FP8_DISTOPT_KERNELS"] = before


@pytest.mark.parametrize("from_a_thread", [False, True])
def test_one_rank_forks_while_its_weights_are_being_gathered(ranks, from_a_thread):
    ranks.run(2, fork_after_a_step, from_a_thread=from_a_thread)


def test_a_child_is_refused_a_gather_that_only_its_parent_could_launch():
    parent = os.getpid()
    assert "wait_for_params" in in_child(lambda: forks.require_process(parent))


def test_a_gather_that_fails_before_a_fork_raises_when_it_is_waited_for():
    class Failing:
        def wait(self):
            raise RuntimeError("the peer is gone")

    work = forks.ForkSafeWork(Failing())
    assert in_child(lambda: torch.ones(1)) == 1
    with pytest.raises(RuntimeError, match="the peer is gone"):
        work.wait()
