"""Compares the diagram in docs/buckets.md with the layout that the bucket planner produces."""

import re

import torch
from torch import nn

from fp8_distopt import layout
from fp8_distopt.optim.buffers.param_table import ParamTable
from fp8_distopt.optim.rules.adamw import AdamW
from tests.docs.pages import PAGES

ELEMENTS_PER_CHARACTER = 32


def draw(plan, names):
    cells = ["."] * (plan.numel // ELEMENTS_PER_CHARACTER)
    for placement in plan.placements:
        for element in range(placement.span.start, placement.span.stop, ELEMENTS_PER_CHARACTER):
            cells[element // ELEMENTS_PER_CHARACTER] = names[placement.index]
    width = plan.shard_numel // ELEMENTS_PER_CHARACTER - 2
    return "".join(cells), "".join(
        "[" + f" rank {r}'s shard ".center(width, "-") + "]" for r in range(plan.ranks)
    )


def test_the_diagram_matches_the_planned_layout():
    page = PAGES["buckets.md"]
    sentences = re.search(r"A model defines .*? per bucket", page.prose, re.DOTALL)[0]
    *sizes, ranks, cap = (int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", sentences))
    model = nn.ParameterDict([(name, torch.zeros(size)) for name, size in zip("ABCD", sizes, strict=True)])
    table = ParamTable([{"params": list(model.parameters()), "precision": "full"}], [AdamW()], model)
    specs = [layout.ParamSpec(info.param.numel(), info.key, 4) for info in table]
    plans = layout.plan_buckets(specs, [info.index for info in table.bucket_order], ranks, 4 * cap)

    step = layout.CHUNK // ELEMENTS_PER_CHARACTER
    lines = ["element   " + "".join(f"{n:<{step}}" for n in range(0, cap + 1, layout.CHUNK)).rstrip()]
    for number, plan in enumerate(plans):
        contents, shards = draw(plan, [info.name for info in table])
        lines += ["", f"bucket {number}  {contents}", f"          {shards}"]
    assert page.blocks[0].code.splitlines() == lines
