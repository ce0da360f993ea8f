"""Runs the Python blocks in the docs exactly as they are written."""

import contextlib
import os

import pytest

from tests.docs.pages import PAGES, blocks_in
from tests.docs.preludes import CANNOT_RUN, PACKAGE_ONLY, WITH_FRAMEWORKS
from tests.ranks import RankPool

BLOCKS = {block.name: block for block in blocks_in("python")}
PRELUDES = PACKAGE_ONLY | WITH_FRAMEWORKS


def pages_of(preludes):
    return sorted({name.partition("#")[0] for name in preludes})


def run_page(page, folder, chosen):
    os.chdir(folder)
    for name, block in BLOCKS.items():
        if block.path.name == page and name in chosen:
            names = {"__name__": "__main__"}
            with contextlib.contextmanager(PRELUDES[name])(names):
                exec(block.compile(), names)


@pytest.fixture
def own_ranks(monkeypatch):
    """Yield a private rank pool, because a block may change its process permanently."""
    monkeypatch.setenv("FP8_DISTOPT_KERNELS", "torch")  # which need no compiling
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with contextlib.closing(RankPool()) as pool:
        yield pool


def test_each_block_has_a_prelude_or_a_reason_in_preludes_py():
    assert sorted(BLOCKS) == sorted([*PACKAGE_ONLY, *WITH_FRAMEWORKS, *CANNOT_RUN])


def test_no_block_is_in_a_language_that_nothing_checks():
    known = blocks_in("python", "sh", "console", "text", "diff")  # test_migration.py runs the diff
    assert [block.name for page in PAGES.values() for block in page.blocks if block not in known] == []


@pytest.mark.parametrize("page", pages_of(PACKAGE_ONLY))
def test_the_blocks_run_on_two_ranks(page, own_ranks, tmp_path):
    own_ranks.run(2, run_page, page=page, folder=tmp_path, chosen=list(PACKAGE_ONLY))


@pytest.mark.integration
@pytest.mark.parametrize("page", pages_of(WITH_FRAMEWORKS))
@pytest.mark.slow
def test_the_blocks_run_with_their_framework(page, own_ranks, tmp_path):
    own_ranks.run(1, run_page, page=page, folder=tmp_path, chosen=list(WITH_FRAMEWORKS))


@pytest.mark.parametrize("name", CANNOT_RUN)
def test_a_block_that_cannot_run_here_compiles(name):
    BLOCKS[name].compile()
