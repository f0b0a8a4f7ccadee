import re
import runpy
import subprocess
import sys
from inspect import signature
from types import ModuleType
from typing import get_type_hints

import pytest
from helpers import REPOSITORY_ROOT

import jaxmf
from jaxmf.cli import main
from jaxmf.cli.arguments import parse_settings
from jaxmf.cli.commands import measure
from jaxmf.pipeline import Measurement, MeasureSettings
from jaxmf.statistics.correlation.statistic import Method
from jaxmf.statistics.minkowski.statistic import Unit

ROOT = REPOSITORY_ROOT
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.long_running
def test_importing_loads_no_optional_package_and_changes_no_config():
    script = """
import sys, jax
before = dict(jax.config.values)
import jaxmf
[getattr(jaxmf, name) for name in dir(jaxmf)]
assert all(jax.config.values[name] == value for name, value in before.items())
optional = "astropy blackjax camb getdist h5py healpy matplotlib numpyro optax psutil typer"
optional += " dask jinja2 pydantic"
print(*set(optional.split()) & set(sys.modules))
"""
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert loaded.stdout.split() == []


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "jaxmf", "measure", "--help"]
    run = subprocess.run(command, capture_output=True, check=True, text=True)
    assert "--radius" in re.sub(r"\x1b.*?m", "", run.stdout)
    assert not re.search(r"\| +(jax|numpy)$", run.stderr, re.MULTILINE)


def test_the_commands_defaults_are_those_of_the_settings():
    arguments = {name: p.default for name, p in signature(measure).parameters.items()}
    del arguments["catalogs"], arguments["out"]
    assert parse_settings(arguments | {"radius": "6"}) == MeasureSettings(radius=6)


def test_the_commands_choices_are_those_of_the_library():
    arguments = get_type_hints(measure)
    assert (arguments["unit"], arguments["xi_method"]) == (Unit, Method | None)


def make_page_case(page):
    is_long = page.stem in ("fitting", "fnl")
    return pytest.param(page, id=page.name, marks=[pytest.mark.optimized] * is_long)


@pytest.mark.parametrize("page", list(map(make_page_case, PAGES)))
@pytest.mark.long_running
def test_the_manual_runs_and_its_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {}
    if page.stem in ("cosmology", "mocks", "fitting", "fnl"):
        pytest.importorskip("camb")
    assert text.startswith("# ")
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists()
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(compile(example, page.name, "exec"), names)


def test_the_api_page_lists_every_public_name_once():
    public = []
    for name in jaxmf.__all__:
        if isinstance(package := getattr(jaxmf, name), ModuleType):
            # A name that is also at the top level is listed there.
            public += [f"{name}.{part}" for part in package.__all__ if part not in jaxmf.__all__]
        else:
            public.append(name)
    listed = re.findall(r"^::: jaxmf\.(\S+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    # A function with its module's name is listed through that module.
    listed = [re.sub(r"(\.\w+)\1$", r"\1", name) for name in listed]
    assert sorted(listed) == sorted(public)


@pytest.mark.long_running
def test_the_getting_started_commands_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs/index.md").read_text().replace("\\\n", " ")
    example, arguments = re.search(r"python (examples/\S+) +&& +jaxmf (.*)", text).groups()
    runpy.run_path(str(ROOT / example))
    with pytest.raises(SystemExit, match=r"^0$"):
        main(arguments.split())
    assert "wrote mock.h5 and mock.png" in capsys.readouterr().out
    # The mock is lognormal.
    assert Measurement.load("mock.h5").skewness.min() > 2
