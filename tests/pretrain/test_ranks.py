from contextlib import closing

import pytest

from fp8_distopt.errors import ConfigError, DamagedCheckpointError, DistOptError
from fp8_distopt.pretrain.errors import AllRanksError, RefusedError
from fp8_distopt.pretrain.ranks import open_control_group, run_on_rank0


def result_and_error(raised):
    def fail():
        raise raised("the cause")

    with closing(open_control_group()) as control:
        result = run_on_rank0(control, lambda: {"rank": control.rank})
        with pytest.raises(DistOptError, match="the cause") as caught:
            run_on_rank0(control, fail)
    return result, caught.type


@pytest.mark.parametrize(
    ("raised", "expected"),
    [
        (ConfigError, RefusedError),
        (PermissionError, AllRanksError),
        (DistOptError, AllRanksError),
        (DamagedCheckpointError, DamagedCheckpointError),
    ],
)
def test_every_rank_gets_the_result_or_the_error_of_rank_0(ranks, raised, expected):
    assert ranks.run(2, result_and_error, raised=raised) == [({"rank": 0}, expected)] * 2
