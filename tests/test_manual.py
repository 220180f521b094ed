"""The code of the README and of each page runs, top to bottom."""

import re
import runpy
from pathlib import Path

import matplotlib
import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text())
]

pytestmark = pytest.mark.filterwarnings("ignore::jaxis.UnreliableWarning")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("Agg")
    exec(compile("\n".join(BLOCK.findall(page.read_text())), page.name, "exec"), {"__name__": "manual"})


def test_the_worked_example_flags_only_the_bad_proposal(capsys):
    runpy.run_path(str(ROOT / "examples" / "worked_example.py"))
    flagged = [line for line in capsys.readouterr().out.splitlines() if "UNRELIABLE" in line]
    assert [line.split(":")[0] for line in flagged] == ["Bad proposal N(1, 1)"]
