import re

import pytest

from tests.docs.pages import PACKAGE, PAGES, REPOSITORY, spans


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)[^)]*\)", page.prose)
    return [target for target in targets if "://" not in target]


def resolves(page, target):
    file, _, anchor = target.partition("#")
    path = page.path.parent / file if file else page.path
    return path.exists() and (not anchor or (path.name in PAGES and anchor in PAGES[path.name].sections))


@pytest.mark.parametrize("name", PAGES)
def test_every_link_and_anchor_resolves(name):
    assert [target for target in links(PAGES[name]) if not resolves(PAGES[name], target)] == []


def test_the_readme_leads_to_every_page():
    linked = {target.removeprefix("docs/") for target in links(PAGES["README.md"])}
    assert PAGES.keys() - linked == {"README.md"}


def test_paths_in_prose_exist():
    named = {span for page in PAGES.values() for span in spans(page.prose)}
    paths = [span for span in named if re.fullmatch(r"(tests|examples|fp8_distopt|docs|\.ci)/[\w/.]*", span)]
    assert [path for path in paths if not (REPOSITORY / path).exists()] == []


def test_the_architecture_names_real_files_and_every_part_of_the_package():
    named = {span for span in spans(PAGES["architecture.md"].prose) if span.endswith((".py", "/"))}
    assert [name for name in named if not any(PACKAGE.rglob(name.rstrip("/")))] == []
    parts = {path.name for path in PACKAGE.glob("[a-z]*.py")}
    parts |= {f"{path.parent.name}/" for path in PACKAGE.glob("*/__init__.py")}
    assert parts - named == set()


def test_the_ci_page_has_every_target_and_stage():
    page = PAGES["ci.md"]
    targets = re.search(r"^\.PHONY:(.*)", (REPOSITORY / "Makefile").read_text(), re.MULTILINE)[1].split()
    assert set(targets) - set(spans(page.prose)) == set()
    called = re.findall(r"sh 'make (\S+)'", (REPOSITORY / "Jenkinsfile").read_text())
    assert [span for row in page.rows("jenkins") for span in spans(row[3]) if "=" not in span] == called


def test_the_contributing_guide_names_real_files():
    text = (REPOSITORY / "CONTRIBUTING.md").read_text()
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", text) + re.findall(r"\]\(([^)]+)\)", text)
    assert len(paths) > 10
    assert [p for p in paths if not (REPOSITORY / p).exists() and not (PACKAGE / "optim" / p).exists()] == []
