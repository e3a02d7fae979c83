"""The examples, and the Python blocks of the README and the manual, run as written."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = "usage", "simulators", "checkpoints", "ksd", "big-data", "functionals"
PAGES += "hard-posteriors", "optimization"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.integration
def test_quickstart(capsys):
    runpy.run_path(str(ROOT / "examples/quickstart.py"))
    assert capsys.readouterr().out.count("ess_bulk") == 2


def test_simulator_example(capsys):
    mcmc = runpy.run_path(str(ROOT / "examples/simulator.py"), run_name="__main__")["mcmc"]
    found = mcmc.get_samples()["R0"]
    assert abs(found.mean() - 3.2) < 4 * found.std() < 0.5
    assert "calls, of which" in capsys.readouterr().out


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_code_blocks(page):
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL):
        exec(block, namespace)
    assert (
        len(namespace["mcmc"].get_samples()) if "mcmc" in namespace else namespace["result"].success
    )
