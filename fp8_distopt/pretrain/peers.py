"""Decisions that every rank must share. They travel between the hosts, so they never wait for a GPU."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from fp8_distopt.comm.control import ControlGroup, GlooControlGroup, LocalControlGroup, open_private_gloo
from fp8_distopt.errors import DistOptError
from fp8_distopt.pretrain.errors import JointError, RefusedError
from fp8_distopt.pretrain.ranks import Placement

T = TypeVar("T")


class Peers:
    """Building it is collective, as are its methods."""

    def __init__(self) -> None:
        placement = Placement.from_process_group()
        self.is_first = placement.rank == 0
        self._control: ControlGroup = LocalControlGroup()
        if placement.world_size > 1:
            assert dist.group.WORLD is not None
            self._control = GlooControlGroup(open_private_gloo(dist.group.WORLD, range(placement.world_size)))

    def maximum(self, *values: int) -> list[int]:
        return self._control.all_reduce_max(values)

    def agree_on(self, number: int) -> bool:
        return sum(self.maximum(number, -number)) == 0

    def ask_first(self, action: Callable[[], T]) -> T:
        """Runs `action` on the first rank. Every rank gets its result, which must fit JSON, or its error."""
        answer: dict[str, Any] = {}
        if self.is_first:
            try:
                answer = {"result": action()}
            except (DistOptError, OSError) as error:
                answer = {"error": str(error), "refused": isinstance(error, RefusedError)}
        answer = json.loads(self._control.broadcast_text(0, json.dumps(answer)))
        if "error" in answer:
            raise (RefusedError if answer["refused"] else JointError)(answer["error"])
        return answer["result"]

    def close(self) -> None:
        self._control.close()
