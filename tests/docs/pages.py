"""Parses the README and the pages in docs/ into sections, code blocks and tables."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

REPOSITORY = Path(__file__).parents[2]
PACKAGE = REPOSITORY / "fp8_distopt"


class Block(NamedTuple):
    name: str  # like "gpu.md#cuda-graphs"; a section's second block in one language ends in "/2"
    language: str
    code: str
    path: Path
    line: int

    def compile(self):
        """Compile the block so that tracebacks show the page's line numbers."""
        return compile("\n" * self.line + self.code, str(self.path), "exec")


class Page:
    def __init__(self, path):
        self.path, self.name, self.text = path, path.name, path.read_text(encoding="utf-8")
        self.blocks, self.sections = [], {}  # the lines of prose, by GitHub's anchor
        anchor, seen = "", Counter()
        lines = enumerate(self.text.splitlines(), 1)
        for number, line in lines:
            if fence := re.fullmatch(r"( *)(`{3,}|~{3,}) *(.*)", line):
                indent, mark, language = fence.groups()
                code = ""
                for _, inner in lines:
                    if inner.strip() == mark:
                        break
                    code += inner.removeprefix(indent) + "\n"
                seen[anchor, language] += 1
                suffix = f"/{count}" if (count := seen[anchor, language]) > 1 else ""
                self.blocks.append(Block(f"{self.name}#{anchor}{suffix}", language, code, path, number))
            elif heading := re.fullmatch(r"#+ (.*)", line):
                slug = re.sub(r"[^\w\- ]", "", heading[1].lower()).replace(" ", "-")
                anchor = f"{slug}-{seen[slug]}" if seen[slug] else slug
                seen[slug] += 1
                self.sections[anchor] = [line]
            else:
                self.sections.setdefault(anchor, []).append(line)

    @property
    def prose(self):
        return "\n".join(line for lines in self.sections.values() for line in lines)

    def rows(self, anchor):
        """Return the cells of the section's first table, including the header row."""
        table = re.search(r"^(\|.*\n?)+", "\n".join(self.sections[anchor]), re.MULTILINE)
        lines = [line for line in table[0].splitlines() if not line.startswith("|--")] if table else []
        return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def spans(text):
    """Return each piece of text that is enclosed in backticks."""
    return re.findall(r"`([^`]+)`", text)


PAGES = {path.name: Page(path) for path in [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]}


def blocks_in(*languages):
    return [block for page in PAGES.values() for block in page.blocks if block.language in languages]
