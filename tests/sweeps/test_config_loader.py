"""Loading study files and --set values: accepted variants, and error messages."""

import pytest
from conftest import run_cli

from nilmbench import NilmbenchError
from nilmbench.studies import registry
from nilmbench.sweeps import config_loader

CANONICAL_STUDY = (
    "extends: cnn-grid\nappliances: [kettle, Kühlschrank]\nlearning_rates: [0.0005]\ntrain: [2013-05-01, 2013-09-01]\n"
    "optimizers: [adam]\n"
)


def load_content(tmp_path, content):
    (tmp_path / "study.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return config_loader.load_config(tmp_path / "study.yaml", {})[1]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CANONICAL_STUDY.replace("\n", "\r\n"),
        CANONICAL_STUDY.encode("utf-16"),
        CANONICAL_STUDY.encode("cp1252"),
        "# comment\n---\n\n" + CANONICAL_STUDY.replace("[0.0005]", "5e-4"),
        CANONICAL_STUDY.replace("extends: cnn-grid", "Study: CNN_grid").replace(
            "optimizers: [adam]", "Optimizers: Adam"
        ),
        CANONICAL_STUDY.replace("learning_rates", "learning-rates").replace(
            "[kettle, Kühlschrank]", "kettle, Kühlschrank"
        ),
        CANONICAL_STUDY.replace("2013-05-01", "'2013-05-01'"),
    ],
)
def test_equivalent_files_load_equal(tmp_path, content):
    assert load_content(tmp_path, content) == load_content(tmp_path, CANONICAL_STUDY)


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("epoch: 5", "line 6: Unknown key 'epoch'. Did you mean 'epochs'"),
        ("epochs: [five]", "line 6: epochs"),
        ("epochs: []", "at least one"),
        ("optimizers: [sgd]", "line 6: 'optimizers' is given twice"),
        ("backbones: vgg", "Did you mean 'vgg16'"),
        ("heads: 3", "Unknown head '3'"),
        ("test: [01/10/2013, 02/10/2013]", "year first"),
        ("test: [2014-01-01, 2013-01-01]", "must come before"),
        ("resources: {cpu: 2}", "Did you mean 'cpus'"),
        ("resources:\n\tcpus: 2", "line 7.*tabs"),
        ("protocols: transfer", "test_house"),
        ("period: often", "such as 6s"),
        ("seeds: " + "[" * 5000, "nested deeper"),
        ("seeds: &a [*a]", "nested deeper"),
        ("seeds: !!python/object/apply:print [1]", "line 6: not valid YAML"),
        ("#" * 300_000, "over the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_study_is_rejected(tmp_path, addition, message):
    with pytest.raises(NilmbenchError, match=message):
        load_content(tmp_path, CANONICAL_STUDY + addition)


def test_seed_count_is_limited():
    with pytest.raises(NilmbenchError, match="over the limit of 1,000"):
        config_loader.load_config("redd-opm", {"seeds": range(10**6)})


def test_settings_override_extended_files(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: redd-opm\nseeds: [1, 2]\nresources: {cpus: 2}\nthresholds: [5]")
    (tmp_path / "study.yaml").write_text("extends: base.yaml\nthresholds: [50, 12 OPM]")
    settings = config_loader.parse_settings(["models=[knn,rf]", "resources.memory_gb=4"])
    name, config = config_loader.load_config(tmp_path / "study.yaml", settings)
    assert (name, config.seeds, config.thresholds, config.models) == ("redd-opm", [1, 2], [50, "12 opm"], ["KNN", "RF"])
    assert (config.resources.cpus, config.resources.memory_gb) == (2, 4)


@pytest.mark.parametrize("name", registry.list_studies())
def test_printed_study_equals_builtin(tmp_path, name):
    assert load_content(tmp_path, run_cli("studies", name).stdout) == config_loader.load_config(name, {})[1]
