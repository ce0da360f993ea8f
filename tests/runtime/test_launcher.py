import os
from unittest import mock

import pytest

from fp8_distopt.runtime import launcher

ONE_TASK_A_NODE = {"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "SLURM_STEP_NUM_TASKS": "2", "SLURM_LOCALID": "0"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, None),
        ({"LOCAL_WORLD_SIZE": "many"}, None),
        (
            {"SLURM_STEP_TASKS_PER_NODE": "8(x2)", "SLURM_STEP_NUM_TASKS": "16", "SLURM_LOCALID": "3"},
            (8, "3"),
        ),
        (ONE_TASK_A_NODE, None),  # each task has spawned eight ranks
        (ONE_TASK_A_NODE | {"LOCAL_SIZE": "8", "LOCAL_RANK": "5"}, (8, "5")),
    ],
    ids=str,
)
def test_the_innermost_launcher_counts_the_ranks_of_a_node(environment, expected):
    with mock.patch.dict(os.environ, environment, clear=True):
        assert launcher.place_on_node(16) == expected
