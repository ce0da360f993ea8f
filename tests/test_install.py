"""The package as a user installs it, away from the checkout. Nothing is downloaded."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.pretrain.runs import REPOSITORY, TIMEOUT, TINY, read_metrics

pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(
        not shutil.which("git") or not (REPOSITORY / ".git").exists(), reason="needs git and a git checkout"
    ),
]


def run(*command, cwd):
    # Under a git hook, GIT_DIR would point these commands at the checkout's repository.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    environment.pop("PYTHONPATH", None)
    result = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=TIMEOUT
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of the working tree's files that git does not ignore."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=REPOSITORY)
    for name in listed.split("\0"):
        if (REPOSITORY / name).is_file():
            (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, tmp_path / "source" / name)
    return tmp_path / "source"


def install_and_train(requirement, source, *arguments):
    home = source.parent
    venv.create(home / "venv", symlinks=True)
    python = home / "venv" / "bin" / "python"
    packages = Path(run(python, "-c", "import site; print(site.getsitepackages()[0])", cwd=home).strip())
    # This lends torch and pip. The lender's own .pth files, the editable install's among them, are not read.
    (packages / "outer.pth").write_text("\n".join([*site.getsitepackages(), site.getusersitepackages()]))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--ignore-installed"]
    run(python, "-m", "pip", "install", *offline, requirement, cwd=home)
    shutil.rmtree(source)

    printed = run(python.with_name("fp8-distopt"), "--version", cwd=home).split()[-1]
    assert (packages / f"fp8_distopt-{printed}.dist-info").is_dir()
    imported = run(python, "-c", "import fp8_distopt; print(fp8_distopt.__file__)", cwd=home)
    assert Path(imported.strip()).parent == packages / "fp8_distopt"
    run(python.with_name("fp8-distopt"), "train", "--steps", "3", *TINY, *arguments, cwd=home)
    return read_metrics(home / "runs" / "train")


@pytest.mark.slow
def test_a_wheel_trains(source, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", source, cwd=tmp_path)
    (wheel,) = (tmp_path / "dist").glob("*-py3-none-any.whl")
    rows = install_and_train(wheel, source, "--nproc", "2")
    assert [row["step"] for row in rows] == [1, 2, 3]


@pytest.mark.slow
def test_a_git_url_trains(source):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", *identity, "commit", "--message", "Snapshot", cwd=source)
    # The wheel's test already pays for compiling the default kernels in a new place.
    rows = install_and_train(f"git+{source.as_uri()}", source, "kernels=torch")
    assert [row["step"] for row in rows] == [1, 2, 3]
