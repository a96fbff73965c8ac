"""The docs' examples run, their commands parse, and their links lead somewhere."""

import itertools
import re
import runpy
import shlex

import pandas as pd
import pytest
import typer
import typer.testing
from conftest import ROOT, make_house_frame

import nilmbench
from nilmbench import cli
from nilmbench.core.workspace import Workspace
from nilmbench.models import registry
from nilmbench.sweeps import config_loader
from nilmbench.tracking.mlflow_client import open_client

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"))


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    """The working directory, with the files that the docs show."""
    monkeypatch.chdir(tmp_path)
    for page, language in itertools.product(("own-model.md", "tutorial.md"), ("python", "yaml")):
        for block in find_code_blocks(page, language):
            if name := re.match(r"# (\w+\.\w+)\n", block):
                (tmp_path / name[1]).write_text(block)
    return tmp_path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_study_files_and_links(page, example_directory):
    for line in re.findall(r"(?m)^nilmbench (.*)", "".join(find_code_blocks(page, "sh"))):
        name, *words = shlex.split(line, comments=True)
        parameters = typer.main.get_command(cli.app).commands[name].make_context(name, words).params
        if name == "sweep":
            assert config_loader.load_config(parameters["study"], config_loader.parse_settings(parameters["set"] or ()))
    for block in find_code_blocks(page, "yaml"):
        (example_directory / "example.yaml").write_text(block)
        assert all(registry.resolve_models(config_loader.load_config("example.yaml", {})[1].models, "watts", {}))
    for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text("utf-8")):
        assert (page.parent / target).exists()
        if anchor:
            text = (page.parent / target).read_text("utf-8").lower().replace(",", "").replace("-", " ")
            assert f"# {anchor.replace('-', ' ')}\n" in text


def test_csv_example_converts(example_directory):
    (example_directory / "meter.csv").write_text(find_code_blocks("own-data.md", "csv")[0])
    assert nilmbench.load(nilmbench.convert("meter.csv").name)["kettle"].tolist() == [0, 2400]


def test_example_model_reaches_tables_and_mlflow(run_ray_sweep, example_directory):
    assert (
        len(
            (example_directory / "mine.py").read_text().splitlines()
            + (example_directory / "mine.yaml").read_text().splitlines()
        )
        < 15
    )
    nilmbench.convert(make_house_frame(1))
    result = run_ray_sweep("mine.yaml", workspace=None)
    assert (
        result.failed == 0 and pd.read_csv(result.folder / "tables" / "summary.csv")["Model"][0] == "forest (depth=12)"
    )
    runs = open_client(Workspace.from_paths()).search_runs(["1"], "params.`own.depth` = '12'")
    assert sorted(run.data.params["appliance"] for run in runs) == ["fridge", "kettle"]
    assert registry.resolve_models(
        config_loader.load_config("disaggregate", {"models": "net.py:dense"})[1].models, "watts", {}
    )[0].is_network


def test_python_page_runs(run_ray_sweep, example_directory):
    namespace = {}
    exec("\n".join(find_code_blocks("python.md", "python")), namespace)
    assert namespace["sweep"].failed == 0 and namespace["prediction"].totals["fridge"] > 0


def test_tutorial_reaches_leaderboard(run_ray_sweep, example_directory):
    runpy.run_path("make_houses.py")
    for line in re.findall(r"(?m)^nilmbench (.*)", "".join(find_code_blocks("tutorial.md", "sh"))):
        result = typer.testing.CliRunner().invoke(cli.app, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == 0, result.output
    leaderboard = pd.read_csv("results/tables/leaderboard.csv")
    assert set(leaderboard["Model"]) == {"zero", "mean", "context", "trees"}
