"""No command modifies a user's file that has the name of one of its outputs."""

import contextlib
import os
import re
import shlex
import subprocess
import sys

import pytest
import typer
from conftest import BASE_ENVIRONMENT, make_house_frame
from processes import find_free_port

import nilmbench
from nilmbench import NilmbenchError, cli

SWEEP_COMMAND = "sweep --study disaggregate --dataset home --set models=[mean] --set appliances=[fridge] --serial"
# Each command line, and the pattern of the user's file that its error must name, or None if it must succeed.
COMMAND_CASES = {
    "convert {shared}/home.csv --name home": r"store/home/manifest\.json",
    "convert {shared}/home.csv --name new": None,
    "datasets home --store {store}": None,
    f"{SWEEP_COMMAND} --store {{store}} --out .": r"provenance\.json",
    f"{SWEEP_COMMAND} --store {{store}}": r"results/disaggregate-",
    f"{SWEEP_COMMAND} --store {{store}} --out new": None,
    "report {sweep} --out paper": "paper/tables/",
    "predict {sweep}/models/mean {shared}/home.csv --out watts.csv": r"watts\.csv",
    "score {shared}/home.csv {shared}/home.csv --out scores.csv": r"scores\.csv",
    "plot {sweep} --out day.png": r"day\.png",
    "export home home.h5 --store {store}": r"home\.h5",
    "download ukdale --mirror {closed_port_url}": r"downloads/ukdale\.zip",
    "demo --no-cnn": "results/demo-redd-opm/",
    "cache --clear": None,
}
EXTRA_OUTPUT_PATHS = (
    "cache/embeddings.npz", "downloads/ukdale.zip", "results/demo-redd-opm/report.html", "windows.yaml", "day.png",
    "tmp/convert/notes.txt", "tmp/convert.lock", "mlflow/lock", "store/new/house=1/version=1/notes.txt",
)  # fmt: skip
UNTESTED_COMMANDS = {"studies", "ui"}  # one only prints; the other opens the database as a sweep does


def run_command(command_line, directory):
    with contextlib.chdir(directory):
        typer.main.get_command(cli.app).main([*shlex.split(command_line), "--workspace", "."], standalone_mode=False)


def list_files(directory):
    return [path.relative_to(directory) for path in directory.rglob("*") if path.is_file()]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The values for the placeholders in COMMAND_CASES. All are outside the directory that the commands write to."""
    input_directory = tmp_path_factory.mktemp("shared")
    make_house_frame(1).to_csv(input_directory / "home.csv")
    nilmbench.convert(input_directory / "home.csv", workspace=input_directory)
    run_command(SWEEP_COMMAND, input_directory)
    [sweep] = (input_directory / "results").iterdir()
    return {
        "shared": input_directory,
        "sweep": sweep,
        "store": input_directory / "store",
        "closed_port_url": f"http://127.0.0.1:{find_free_port()}/",
    }


@pytest.fixture(scope="module")
def output_paths(inputs):
    """The relative paths that the commands write, except hidden and hashed names, which users do not choose."""
    for command_line in COMMAND_CASES:
        if command_line.startswith(("datasets", "predict", "score", "export")):
            run_command(command_line.format(**inputs), inputs["shared"])
    sweep_paths = [f"{out}{name}" for name in list_files(inputs["sweep"]) for out in ("", "paper/")]
    names = {*EXTRA_OUTPUT_PATHS, *map(str, list_files(inputs["shared"])), *sweep_paths} - {"paper/provenance.json"}
    return sorted(name for name in names if not re.search(r"(^|/)\.|[0-9a-f]{32}|version=[0-9a-f]{12}", name))


def test_every_command_has_a_case():
    assert {command_line.split()[0] for command_line in COMMAND_CASES} | UNTESTED_COMMANDS == set(
        typer.main.get_command(cli.app).commands
    )


@pytest.mark.parametrize("command_line", COMMAND_CASES)
def test_user_files_are_unchanged(command_line, inputs, output_paths, tmp_path):
    assert {"report.html", "mlflow/mlflow.db", "models/mean/model.json", "watts.csv"} < set(output_paths)
    user_files = {tmp_path / name: f"user content of {name}".encode() for name in output_paths}
    for path, content in user_files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    error_pattern = COMMAND_CASES[command_line]
    with pytest.raises(NilmbenchError, match=error_pattern) if error_pattern else contextlib.nullcontext():
        run_command(command_line.format(**inputs), tmp_path)
    assert {path: path.read_bytes() for path in user_files} == user_files


def test_killed_predict_leaves_no_files_in_tmpdir(inputs, tmp_path):
    temp_directory = tmp_path / "temporary"
    temp_directory.mkdir()
    arguments = [inputs["sweep"] / "models" / "mean", inputs["shared"] / "home.csv", tmp_path / "a.csv"]
    # Killed when the mains has been stored, and predicting begins.
    code = "import os, sys, nilmbench; from nilmbench.data import alignment as align\n"
    code += "align.load_summed_groups = lambda *_, **__: os.kill(os.getpid(), 9)\nnilmbench.predict(*sys.argv[1:])"
    process = subprocess.run(
        [sys.executable, "-c", code, *arguments], env=BASE_ENVIRONMENT | {"TMPDIR": os.fspath(temp_directory)}
    )
    assert process.returncode == -9
    assert not list_files(temp_directory)
    assert list(tmp_path.rglob("*.parquet"))
    nilmbench.predict(*arguments)
    assert not list(tmp_path.rglob("*.parquet"))
