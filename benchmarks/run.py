"""Time each feature beside its baseline, as whole processes from a cold cache. docs/performance.md has the figures.

    python benchmarks/run.py [CASE...] --data DIR --nilmtk-python PYTHON --contrib-python PYTHON

DIR is REDD's low_freq directory, with house_1, house_3 and house_5. Without it, simulated houses of a similar size
stand in. Without NILMTK or nilmtk-contrib, its side is left out.
Everything takes about two hours on 2 cores.
"""

import argparse
import itertools
import json
import math
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pandas as pd
from harness import BASELINES, Harness, get_megabytes, print_row
from measure import Measurement, measure_process

import nilmbench

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from processes import start_ray_cluster

BUSY_MODEL = """
import time
from sklearn.dummy import DummyRegressor

class Busy(DummyRegressor):
    def __init__(self, random_state=None):
        super().__init__()
        self.random_state = random_state

    def fit(self, X, y):
        end = time.process_time() + 3
        while time.process_time() < end:
            pass
        return super().fit(X, y)
"""
APPLIANCES = [
    "Appliance8",
    "Appliance1",
    "Appliance5",
    "Appliance3",
    "Appliance2",
]  # a kettle, and the other four common appliances
CONTRIB = {"seq2point": "Seq2PointTorch", "tcn": "TCN", "nilmformer": "NILMFormer"}
OPM_MODELS = ["CART", "ET", "KNN", "KNN-CB", "LDA", "NB", "RF"]


def drop_page_cache(directory: Path) -> None:
    """Drop the files from the page cache, where only a small house would fit."""
    for path in directory.rglob("*.dat"):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Cases(Harness):
    def make_six_house_source(self, house: Path) -> Path:
        """NILMTK's converter fails unless all of REDD's houses are there, so the other five get one reading each."""
        (directory := self.make_path()).mkdir()
        (directory / "house_1").symlink_to(house.resolve())
        for number in range(2, 7):
            (directory / f"house_{number}").mkdir()
            (directory / f"house_{number}" / "channel_1.dat").write_text("1303132929 1\n")
        return directory

    def _compare_opm(self, name: str, house: Path, *options: str, **settings: object) -> None:
        """Time conversion and the paper's protocol against the plain script, and compare their results."""
        conversion = self.run_cli("convert", house, "--name", "d", "--workspace", source_workspace := self.make_path())
        measured, workspace = self.run_sweep(
            "redd-opm", source_workspace, models=OPM_MODELS, protocols="paper", **settings
        )
        results = pd.read_parquet(workspace / "out" / "results.parquet")
        total = Measurement(conversion.seconds + measured.seconds, max(conversion.gigabytes, measured.gigabytes), "")
        model_seconds = results.groupby("model")["seconds"].sum()[OPM_MODELS]
        note = ", ".join(f"{model} {seconds:.1f}" for model, seconds in model_seconds.items())
        print_row(f"redd-opm, {name}", measured, note=f"{measured.cpu_seconds:.0f} CPU s: {note}")
        if self.options.no_opm_baseline:
            print_row("... with conversion", total)
            return
        script = [self.options.opm_script] if self.options.opm_script else [BASELINES, "opm"]
        baseline = measure_process(sys.executable, *script, house, workspace / "plain.csv", "--time", *options)
        expected = pd.read_csv(workspace / "plain.csv")
        both = expected.merge(results, on=["model", "window", "threshold", "classes", "train_rows", "test_rows"])
        gap = both["macro_f1_y"] - both["macro_f1_x"]
        note = (
            f"{len(both)} of {len(expected)} counts equal; macro F1 off by {gap.abs().mean():.4f}, RF by "
            f"{gap[both['model'] == 'RF'].mean():+.4f}"
        )
        print_row("... with conversion", total, baseline, note)

    def time_opm(self) -> None:
        self._compare_opm(*self.get_house(1))

    def time_opm_other(self) -> None:
        """A house that the code was not tuned on, at two thresholds to keep the baseline short."""
        name, house = self.get_house(3)
        self._compare_opm(f"{name}, thresholds 0 and 50", house, "--thresholds", "0,50", thresholds=[0, 50])

    def time_opm_gaussians(self) -> None:
        """CPU seconds of LDA and naive Bayes over the 22 variants, against scikit-learn's own."""
        name, house = self.get_house(1)
        source_workspace, seconds = self.store_source(house), []
        for forest in ("nilmbench", "sklearn"):
            _, workspace = self.run_sweep(
                "redd-opm", source_workspace, models=["LDA", "NB"], protocols="paper", forest=forest
            )
            seconds.append(pd.read_parquet(workspace / "out" / "results.parquet").groupby("model")["seconds"].sum())
        for model in ("LDA", "NB"):
            print_row(f"{model}, {name}, CPU time", *(Measurement(by_model[model], 0, "") for by_model in seconds))

    def time_opm_sizes(self) -> None:
        for days in (0.4, 37):
            house = nilmbench.simulate(self.make_path(), days=days, house=2, channels=9, seed=7)
            self._compare_opm(f"simulated, {days} days, threshold 50", house, "--thresholds", "50", thresholds=50)

    def time_entry_points(self) -> None:
        name, house = self.get_house(5)
        source_workspace, settings = self.store_source(house), {"models": OPM_MODELS, "protocols": "paper"}
        print_row(
            f"redd-opm, {name}, Python API", self.run_api("sweep", "redd-opm", workspace=source_workspace, **settings)
        )
        one, _ = self.run_sweep("redd-opm", source_workspace, "--cpus", 1, **settings)
        print_row("... CLI, 1 CPU", one)
        set_options = ["--set", f"models={OPM_MODELS}", "--set", "protocols=paper", "--workspace", source_workspace]
        print_row("... fully cached", self.run_cli("sweep", "--study", "redd-opm", *set_options))
        print_row(
            "... fully cached, into a new directory",
            self.run_cli("sweep", "--study", "redd-opm", *set_options, "--out", self.make_path()),
        )
        print_row("--help", self.run_cli("--help"))
        print_row("a config error", self.run_cli("sweep", "--study", "redd-opm", "--set", "modles=KNN"))
        print_row("datasets", self.run_cli("datasets", "--workspace", source_workspace))

    def time_fixed(self) -> None:
        """What a sweep costs apart from its models, which are trivial here."""
        tiny = self.store_source(nilmbench.simulate(self.make_path(), days=0.05, channels=5))
        idle = {"models": ["majority", "NB"], "protocols": "paper", "window": True, "thresholds": 0}
        self.run_sweep("redd-opm", tiny, "--serial", **idle)  # what is done once after an install
        for options, seeds in (([], 1), (["--serial"], 1), (["--cpus", "2"], 1), ([], 1000)):
            run, _ = self.run_sweep("redd-opm", tiny, *options, seeds=list(range(seeds)), **idle)
            print_row(
                f"a sweep of idle trials: {2 * seeds:,} {' '.join(options)}", run, note=f"{run.cpu_seconds:.1f} CPU s"
            )

    def time_nodes(self) -> None:
        """The nodes share this machine with the head and the driver, so it needs two cores that do nothing else."""
        source = self.make_path()
        for house in (2, 3):
            nilmbench.simulate(source, "refit", 3, house=house, seed=house)
        source_workspace = self.store_source(source)
        (source_workspace / "busy.py").write_text(BUSY_MODEL)
        task = {"name": "each", "appliances": ["kettle"], "leave_one_out": [{"dataset": "d", "houses": [2, 3]}]}
        suite = {"extends": "disaggregate", "models": ["busy.py:Busy"], "seeds": list(range(50)), "tasks": [task]}
        (source_workspace / "suite.yaml").write_text(json.dumps(suite))
        sweep = [
            sys.executable,
            "-m",
            "nilmbench",
            "sweep",
            "--study",
            source_workspace / "suite.yaml",
            "--store",
            source_workspace / "store",
        ]
        runs = []
        for count in (1, 2):
            with start_ray_cluster(count, dict(os.environ)) as cluster:
                location_options = "--workspace", self.make_path(), "--address", cluster["address"]
                runs.append(measure_process(*sweep, *location_options, env=cluster["env"]))
        print_row("a simulated suite of 100 trials of 3 s, on two nodes of one CPU against one", runs[1], runs[0])

    def store_many_houses(self) -> Path:
        """As many as REFIT has, of 5 million rows each."""
        workspace = self.make_path()
        for number in range(101, 121):  # numbers that no real house has
            directory = nilmbench.simulate(self.make_path(), "refit", 476, house=2, seed=number)
            file = (directory / "CLEAN_House2.csv").rename(directory / f"CLEAN_House{number}.csv")
            nilmbench.convert(file, name="d", workspace=workspace)
            shutil.rmtree(directory)
        return workspace

    def time_memory(self) -> None:
        source_workspace = self.store_many_houses()
        # Small enough to get through all rows. An epoch is as long as a shard of them, or four fifths of a house.
        small = {"window_rows": 9, "filters": 2, "code": 8, "epoch_rows": 2**22, "batch_size": 4096, "patience": 99}
        for count in (2, 19):
            network = {"use": "dae", "params": small | {"epochs": math.ceil(1.25 * count)}}
            for model, appliances in (("context", APPLIANCES), (network, APPLIANCES[:1])):
                train, test = ({"dataset": "d", "houses": list(item)} for item in (range(101, 101 + count), [120]))
                tasks = [{"name": "many", "appliances": appliances, "train": train, "test": test}]
                settings = {"models": json.dumps([model]), "tasks": json.dumps(tasks), "period": "8s"}
                run, _ = self.run_sweep("disaggregate", source_workspace, **settings)
                name = model if isinstance(model, str) else model["use"]
                print_row(f"{name}, trained on {count} simulated houses of 5 million rows", run)

    def _run_fridge_task(self, source_workspace: Path, models: list[dict], train: dict, test: dict) -> pd.DataFrame:
        tasks = [{"name": "fridge", "appliances": ["fridge"], "train": train, "test": test}]
        _, workspace = self.run_sweep(
            "disaggregate", source_workspace, models=json.dumps(models), tasks=json.dumps(tasks)
        )
        return pd.read_parquet(workspace / "out" / "results.parquet").set_index("model")

    def _build_contrib_entry(self, model: str, epochs: int) -> dict:
        params = {"sequence_length": 99, "n_epochs": epochs, "batch_size": 128}
        use, python = f"nilmtk_contrib.torch.{CONTRIB[model]}", self.options.contrib_python
        return {"name": f"their {model}", "use": use, "python": python, "params": params}

    def time_networks(self) -> None:
        """CPU seconds until ours has the error of nilmtk-contrib's after the board's three epochs, on a later week."""
        if not self.options.contrib_python:
            return
        name, house = self.get_house(1)
        train, validation = (
            {"dataset": "d", "house": 1, "dates": dates, "first": "66h"}
            for dates in (["2011-04-18", "2011-04-25"], ["2011-04-25", "2011-05-02"])
        )
        models = [self._build_contrib_entry(model, 3) for model in CONTRIB]
        for model, windows in itertools.product(CONTRIB, (160, 320, 640, 1280, 2560, 5120, 10240)):
            params = {"window_rows": 99, "epochs": 3, "batch_size": 32, "epoch_rows": windows}
            models.append({"name": f"{model} {windows}", "use": model, "params": params})
        results = self._run_fridge_task(self.store_source(house), models, train, validation)
        for model in CONTRIB:
            baseline_result, candidates = results.loc[f"their {model}"], results[results.index.str.startswith(model)]
            reached = candidates[candidates["mae"] <= baseline_result["mae"]]
            measured = (reached if len(reached) else candidates.sort_values("mae")).iloc[0]
            note = f"MAE {measured['mae']:.1f} W against {baseline_result['mae']:.1f} W"
            if reached.empty:
                note += ": NOT REACHED"
            print_row(
                f"{model} on {name}: training",
                *(Measurement(r["train_seconds"], 0, "") for r in (measured, baseline_result)),
                note,
            )

    def time_networks_month(self) -> None:
        """CPU seconds to predict 30 days at 60 s, after a token training."""
        if not self.options.contrib_python:
            return
        source_workspace = self.store_source(
            nilmbench.simulate(self.make_path(), days=31, channels=9, start="2011-04-30")
        )
        train, month = (
            {"dataset": "d", "house": 1, "dates": dates}
            for dates in (["2011-04-30", "2011-04-30 08:00"], ["2011-05-01", "2011-05-31"])
        )
        models = [self._build_contrib_entry(model, 1) for model in CONTRIB]
        models += [{"use": model, "name": model, "params": {"window_rows": 99, "epochs": 1}} for model in CONTRIB]
        seconds = self._run_fridge_task(source_workspace, models, train, month)["predict_seconds"]
        for model in CONTRIB:
            print_row(
                f"{model}: predicting a simulated month",
                *(Measurement(seconds[n], 0, "") for n in (model, f"their {model}")),
            )

    def time_cnn(self) -> None:
        house = nilmbench.simulate(self.make_path(), "ukdale", 365, channels=12, mains_from="2013-03-17")
        measured, workspace = self.run_sweep("cnn-grid", self.store_source(house), protocols="paper", save_images=True)
        print_row(
            "cnn-grid, simulated 2013", measured, self.run_baseline("cnn", workspace / "out" / "images" / "paper")
        )
        shutil.rmtree(house)

    def time_cnn_grid(self) -> None:
        """Time the default study, with all its protocols, on UK-DALE House 1."""
        if not self.options.ukdale:
            return
        measured, workspace = self.run_sweep("cnn-grid", self.store_source(self.options.ukdale / "house_1"))
        results = pd.read_parquet(workspace / "out" / "results.parquet")
        ensemble = results[results["name"] == "wecv of best 5"]
        accuracies = ", ".join(f"{row.protocol} {row.accuracy:.3f}" for row in ensemble.itertuples())
        print_row("cnn-grid, UK-DALE 1", measured, note=f"{measured.cpu_seconds:.0f} CPU s; WeCV of five: {accuracies}")

    def time_convert(self) -> None:
        large = "simulated, 100 million readings", nilmbench.simulate(self.make_path(), days=152, seed=7)
        for name, house in (self.get_house(1), large):
            measured = self.run_cli("convert", house, "--name", "d", "--workspace", workspace := self.make_path())
            baseline_result = self.run_nilmtk(
                "nilmtk_convert", self.make_six_house_source(house), file := workspace / "redd.h5"
            )
            print_row(
                f"convert, {name}",
                measured,
                baseline_result,
                f"{get_megabytes(workspace / 'store'):.1f} MB against {get_megabytes(file):.1f}",
            )
            print_row("... Python API", self.run_api("convert", house, workspace=self.make_path()), baseline_result)
        print_row(
            f"load at 6 s, {name}",
            self.run_api("load", "d", period="6s", workspace=workspace),
            self.run_nilmtk("nilmtk_load", file),
        )
        shutil.rmtree(house)

    def time_label(self) -> None:
        house = nilmbench.simulate(self.make_path(), "refit", 4760, house=2, start="2001-01-01")
        measured = self.run_cli("convert", house, "--name", "d", "--workspace", workspace := self.make_path())
        baseline_result = self.run_baseline("bare_pyarrow", *house.glob("*.csv"), workspace / "bare.parquet")
        print_row(
            "convert, simulated REFIT CSV of 50 million rows",
            measured,
            baseline_result,
            f"{measured.cpu_seconds:.1f} CPU s",
        )
        shutil.rmtree(house)
        measured, baseline_result = (
            self.run_baseline(name, workspace, "d") for name in ("label_with_dask", "label_with_pandas")
        )
        print_row(
            "label its 22 variants",
            measured,
            baseline_result,
            "same counts" if measured.output == baseline_result.output else "COUNTS DIFFER",
        )

    def time_predict(self) -> None:
        source_workspace = self.store_source(nilmbench.simulate(self.make_path(), "refit", 30, house=2))
        _, workspace = self.run_sweep(
            "disaggregate", source_workspace, models="context", appliances="kettle,dishwasher,washing_machine,microwave"
        )
        year = self.store_source(nilmbench.simulate(self.make_path(), "refit", 365, house=2, seed=7))
        nilmbench.load("d", channels="Aggregate", period="60s", workspace=year).to_csv(year / "mains.csv")
        arguments = (
            workspace / "out" / "models" / "context",
            year / "mains.csv",
            "--out",
            year / "watts.csv",
            "--workspace",
            year,
        )
        print_row("predict, a simulated year at 60 s", self.run_cli("predict", *arguments))

    def time_scale(self) -> None:
        """A simulated house the size of UK-DALE House 1, and a tenth of it. Needs 30 GB of disk."""
        for days in (164, 1640):
            house = nilmbench.simulate(self.make_path(), "ukdale", days, mains_from="2013-01-02")
            drop_page_cache(house)
            measured = self.run_cli("convert", house, "--name", "d", "--workspace", workspace := self.make_path())
            print_row(
                f"convert, 53 simulated channels, {days} days",
                measured,
                note=measured.output.split("channels, ")[1].split(", 2013")[0],
            )
            shutil.rmtree(house)
            print_row(
                "... align and label",
                self.run_cli("sweep", "--study", "redd-opm", "--dry-run", "--workspace", workspace),
            )


if __name__ == "__main__":
    names = (
        "opm opm_other opm_gaussians opm_sizes entry_points fixed nodes memory networks networks_month cnn cnn_grid "
        "convert label predict scale"
    )
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=names)
    parser.add_argument("--data", type=Path, metavar="DIR")
    parser.add_argument("--ukdale", type=Path, metavar="DIR", help="with house_1; cnn_grid is skipped without it")
    parser.add_argument("--nilmtk-python", metavar="PYTHON")
    parser.add_argument("--contrib-python", metavar="PYTHON")
    parser.add_argument(
        "--opm-script", metavar="FILE", help="another plain script, with the arguments of baselines.opm"
    )
    parser.add_argument("--no-opm-baseline", action="store_true", help="skip the plain script, which takes 20 minutes")
    arguments = parser.parse_args()
    print("| Work | nilmbench | Baseline | Ratio | Note |\n|---|--:|--:|--:|---|")
    for case in arguments.cases or names.split():
        with tempfile.TemporaryDirectory() as directory:
            getattr(Cases(arguments, Path(directory)), f"time_{case}")()
