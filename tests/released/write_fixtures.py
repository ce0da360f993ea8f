"""Writes the pickles, saves and run folders in fixtures/. See README.md for when and how to run it."""

import contextlib
import json
import os
import shutil
import tempfile
from pathlib import Path

from tests.released import pickles, run_folders
from tests.released.run_folders import SAVED_AT, losses_after_the_save
from tests.released.saves import SAVES

FIXTURES = Path(__file__).parent / "fixtures"


def keep(name, folder, expected):
    """Archives keep the fixtures small: most bytes of such tiny saves are repeated headers."""
    shutil.make_archive(FIXTURES / "saves" / name, "xztar", folder)
    (FIXTURES / "saves" / f"{name}.json").write_text(json.dumps(expected, indent=1) + "\n")


def write_gpt_run():
    """It is saved on two ranks, and resumed on one."""
    rows = run_folders.train_gpt("--nproc", "2")
    shutil.rmtree(f"run/checkpoints/step-{run_folders.LAST}")
    for name in ("summary.json", "sample.txt", "loss.png"):
        Path("run", name).unlink()
    lines = Path("run/metrics.jsonl").read_text().splitlines(keepends=True)
    Path("run/metrics.jsonl").write_text("".join(lines[: sum(row["step"] <= SAVED_AT for row in rows)]))
    shutil.copytree("run", "stopped")
    keep("gpt-run", "stopped", {"losses": losses_after_the_save(run_folders.train_gpt())})


def write_nemo_run(ranks):
    run_folders.train_nemo(ranks, signal_at=SAVED_AT, status=143)
    shutil.copytree("run", "stopped")
    keep("nemo-run", "stopped", {"losses": losses_after_the_save(run_folders.train_nemo(ranks))})


def main():
    os.environ.update(FP8_DISTOPT_KERNELS="torch", OMP_NUM_THREADS="1")
    from tests.ranks import RankPool  # its ranks get the environment that it finds on import

    pickles.write_pickles(FIXTURES / "pickles")
    with contextlib.closing(RankPool()) as ranks, tempfile.TemporaryDirectory() as temporary:
        for name in [*SAVES, "gpt-run", "nemo-run"]:
            (folder := Path(temporary, name)).mkdir()
            if name in SAVES:
                save, arguments = SAVES[name]
                keep(name, folder, ranks.run(2, save, folder=folder, writing=True, **arguments)[0])
            else:
                os.chdir(folder)
                write_gpt_run() if name == "gpt-run" else write_nemo_run(ranks)


if __name__ == "__main__":
    main()
