"""Every `sh` and `python` block in the manual is run, in order. Blocks that need other machines are `console`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.real.support import clusters_in

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    names = {}
    with clusters_in(tmp_path / "clusters"):
        for language, code in blocks(page):
            if language == "python":
                exec(code, names)
            else:
                done = subprocess.run(["bash", "-ec", code], capture_output=True, text=True, timeout=300)
                assert done.returncode == 0, done.stderr


def test_links_lead_somewhere():
    links = [page.parent / link for page in PAGES for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())]
    assert links
    assert [link for link in links if not link.exists()] == []
