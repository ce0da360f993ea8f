"""Checks that the support matrix uses only the entries and stand-ins that its page defines."""

import re

from tests.docs.pages import PAGES

PAGE = PAGES["support.md"]


def matrix_cells():
    lines = PAGE.sections["features-by-device"]
    start = next(number for number, line in enumerate(lines) if line.startswith("| Feature |"))
    rows = [line.split("|")[2:-1] for line in lines[start:] if line.startswith("| ")]
    assert len({len(row) for row in rows}) == 1
    return [cell.strip() for row in rows[1:] for cell in row]


def test_each_cell_starts_with_an_entry_of_the_legend():
    legend = tuple(row[0].removesuffix(" …") for row in PAGE.rows("features-by-device")[1:])
    assert [cell for cell in matrix_cells() if not cell.startswith(legend)] == []


def test_the_matrix_names_exactly_the_stand_ins_that_are_described():
    lists = [match[1] for cell in matrix_cells() if (match := re.search(r"Stand-in: (.*)", cell))]
    named = {name.lower() for names in lists for name in names.split(", ")}
    assert named == {row[0].lower() for row in PAGE.rows("stand-ins")[1:]}
