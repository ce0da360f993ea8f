from importlib import metadata

import pytest

import fp8_distopt as fd
from fp8_distopt.integrations.common.versions import require


@pytest.mark.parametrize("installed", ["1.9.3", "2.0.0"])
def test_another_release_is_refused_with_the_range(monkeypatch, installed):
    monkeypatch.setattr(metadata, "version", lambda package: installed)
    with pytest.raises(fd.ConfigError, match=f"{installed} is not supported.*'accelerate>=1.16,<2'"):
        require("accelerate", (1, 16), extra="accelerate")


def test_a_missing_framework_names_the_extra():
    with pytest.raises(fd.ConfigError, match=r"not installed.*trainer extra"):
        require("fp8-distopt-absent", (1, 0), extra="trainer")
