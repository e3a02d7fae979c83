"""The examples, and the Python blocks of the README and the manual, run as written."""

import inspect
import re
import runpy
from operator import attrgetter
from pathlib import Path

import pytest

import cbsample

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text("utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_quickstart(capsys):
    runpy.run_path(str(ROOT / "examples/quickstart.py"))
    assert capsys.readouterr().out.count("ess_bulk") == 2


def test_simulator_example(capsys):
    mcmc = runpy.run_path(str(ROOT / "examples/simulator.py"), run_name="__main__")["mcmc"]
    found = mcmc.get_samples()["R0"]
    assert abs(found.mean() - 3.2) < 4 * found.std() < 0.5
    assert "calls, of which" in capsys.readouterr().out


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "```python" in text])
def test_code_blocks(page):
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL):
        exec(block, namespace)
    assert (
        len(namespace["mcmc"].get_samples()) if "mcmc" in namespace else namespace["result"].success
    )


def test_the_api_page_has_every_name_and_option():
    def spell(parameter):
        is_plain = isinstance(parameter.default, int | float | str | tuple)
        return f"`{parameter.name}={parameter.default!r}`" if is_plain else f"`{parameter.name}`"

    modules = "functionals", "plots"
    names = [f"{module}.{name}" for module in modules for name in getattr(cbsample, module).__all__]
    names += {*cbsample.__all__} - {*modules, "CheckpointError", "ConvergenceWarning"}
    for name in names:
        parameters = inspect.signature(attrgetter(name)(cbsample)).parameters.values()
        assert f"| `{name}` | {', '.join(map(spell, parameters))} |" in PAGES["docs/api.md"]


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (ROOT / page).parent / file if file else ROOT / page
            assert target.exists(), (page, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], page
