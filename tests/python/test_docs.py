"""Runs the snippets of the README and the docs, each page's in order, and checks their links."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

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


def run(page, folder, monkeypatch, launcher=()):
    (folder / "page.py").write_text(script_of(page))
    monkeypatch.setenv("PYTHONPATH", ":".join([str(ROOT), *sys.path]))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    result = subprocess.run(
        [sys.executable, *launcher, "page.py"], cwd=folder, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page)], ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    on_loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    run(page, tmp_path, monkeypatch, torchrun + on_loopback if page.name == "distributed.md" else ())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(
        r"\]\((?!https?:)([^)#]+)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []
