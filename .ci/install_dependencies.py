"""Add the dev extra's packages to an environment, keeping its own torch, Triton and the like.

`pip install '.[dev]'` would not keep them. NVIDIA's torch is a pre-release (2.9.0a0 fails `>=2.9`),
and a Triton installed as `pytorch-triton` would be overwritten by the package named `triton`.

Needs Python 3.11 or later. Arguments go to `pip install`.
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata, util
from pathlib import Path

import tomllib

# Import names. NumPy is here because the others are compiled against it.
KEPT = ("torch", "triton", "apex", "transformer_engine", "numpy")


def name_of(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def extra_requirements(project: dict, extra: str) -> Iterator[str]:
    for requirement in project["optional-dependencies"][extra]:
        if name_of(requirement) == name_of(project["name"]):
            for included in requirement.partition("[")[2].partition("]")[0].split(","):
                yield from extra_requirements(project, included.strip())
        else:
            yield requirement


def kept_versions() -> dict[str, str]:
    """Constraints under which pip fails rather than replace a kept module for another package's sake."""
    providers = metadata.packages_distributions()
    versions = {}
    for module in filter(util.find_spec, KEPT):
        versions[name_of(module)] = "<0"  # Stays if the module came under another package name.
        for provider in providers.get(module, []):
            versions[name_of(provider)] = f"=={metadata.version(provider)}"
    return versions


def main() -> int:
    config = tomllib.loads((Path(__file__).resolve().parents[1] / "pyproject.toml").read_text())
    project = config["project"]
    # The build requirements serve the tests that install the package without a network.
    wanted = [
        *config["build-system"]["requires"],
        *project["dependencies"],
        *extra_requirements(project, "dev"),
    ]
    kept = kept_versions()
    if "torch" not in kept:
        sys.exit(f"{sys.executable} has no torch: install the build you want first")
    with tempfile.TemporaryDirectory() as folder:
        constraints = Path(folder, "kept.txt")
        constraints.write_text("".join(f"{name}{version}\n" for name, version in kept.items()))
        others = [requirement for requirement in wanted if name_of(requirement) not in kept]
        return subprocess.call(
            [sys.executable, "-m", "pip", "install", "-c", constraints, *sys.argv[1:], *others]
        )


if __name__ == "__main__":
    sys.exit(main())
