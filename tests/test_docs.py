"""The example, and the Python blocks of the README and the manual, run as written."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.integration
def test_quickstart(capsys):
    runpy.run_path(str(ROOT / "examples/quickstart.py"))
    assert capsys.readouterr().out.count("ess_bulk") == 2


@pytest.mark.parametrize(
    "page",
    ["README.md", *(f"docs/{name}.md" for name in ("usage", "ksd", "big-data", "functionals"))],
)
def test_code_blocks(page):
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL):
        exec(block, namespace)
    assert len(namespace["mcmc"].get_samples())
