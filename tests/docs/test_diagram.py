"""Compares the diagram in docs/buckets.md with the layout that the bucket planner produces."""

import re

import torch
from torch import nn

from fp8_distopt import layout
from fp8_distopt.optim import catalog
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
    entries = catalog.list_entries([{"params": list(model.parameters()), "precision": "full"}], model)
    specs = [layout.ParamSpec(entry.param.numel(), entry.kind, 4) for entry in entries]
    plans = layout.plan_buckets(specs, catalog.arrival_order(entries, model), ranks, 4 * cap)

    step = layout.CHUNK // ELEMENTS_PER_CHARACTER
    lines = ["element   " + "".join(f"{n:<{step}}" for n in range(0, cap + 1, layout.CHUNK)).rstrip()]
    for number, plan in enumerate(plans):
        contents, shards = draw(plan, [entry.name for entry in entries])
        lines += ["", f"bucket {number}  {contents}", f"          {shards}"]
    assert page.blocks[0].code.splitlines() == lines
