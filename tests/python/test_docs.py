"""Runs the snippets of the README and the docs, each page's in order, and checks their links."""

import re
import sys
from pathlib import Path

import pytest

from processes import run_program, torchrun

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run -->\n)?```(python|sh)\n(.*?)```", re.DOTALL)


def script_of(page):
    """Python blocks, and shell blocks of nothing but `thalweg` commands, as one program."""
    parts = []
    for not_run, language, code in BLOCK.findall(page.read_text()):
        if not_run:
            continue
        if language == "python":
            parts.append(code)
        elif all(line.startswith("thalweg ") for line in code.replace("\\\n", "").splitlines()):
            shell = f'set -e; thalweg() {{ "{sys.executable}" -m thalweg "$@"; }}\n{code}'
            parts.append(f"__import__('subprocess').run(['bash', '-c', {shell!r}], check=True)\n")
    return "\n".join(parts)


@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page)], ids=lambda page: page.name)
def test_snippets_run(page, tmp_path):
    if page.name == "distributed.md":
        (tmp_path / "page.py").write_text(script_of(page))
        torchrun("page.py", folder=tmp_path)
    else:
        run_program(script_of(page), tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(
        r"\]\((?!https?:)([^)#]+)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []
