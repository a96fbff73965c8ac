"""Reports and the MLflow UI in a real browser, and exported tables and figures."""

import csv
import io
import os
import re
import shlex
import shutil
import signal
import subprocess
import zlib

import pandas as pd
import pytest
from conftest import BASE_ENVIRONMENT, ODD_NAMES, build_command, make_house_frame, run_cli
from fontTools.ttLib import TTFont
from playwright.sync_api import sync_playwright
from processes import find_free_port, is_listening, kill_tree, wait_until

import nilmbench
from nilmbench.reporting import figures
from nilmbench.reporting.elements import Figure, Table
from nilmbench.reporting.table_formats import to_latex

APPLIANCE_NAMES = [*ODD_NAMES, "$x^2$ \\input{a} 冰箱"]
MODEL_NAME = "../=<b>_1"
PHONE_VIEWPORT = {"width": 390, "height": 800}


@pytest.fixture(scope="module")
def markup_workspace(tmp_path_factory):
    """One house whose appliance names contain markup."""
    workspace = tmp_path_factory.mktemp("markup")
    frame = make_house_frame(1)
    columns = {name: frame["kettle" if index % 2 else "fridge"] for index, name in enumerate(APPLIANCE_NAMES)}
    pd.DataFrame({"mains": frame["mains"], **columns}).to_csv(workspace / "markup.csv")
    nilmbench.convert(workspace / "markup.csv", workspace=workspace)
    return workspace


@pytest.fixture(scope="module")
def disaggregate_sweep(markup_workspace):
    models = ["co", {"name": MODEL_NAME, "use": "sklearn.linear_model.Ridge"}]
    return nilmbench.sweep("disaggregate", models=models, workspace=markup_workspace, serial=True, progress=False)


@pytest.fixture(scope="module")
def opm_sweep(markup_workspace):
    settings = {"models": "CART", "thresholds": [0, 50]}
    return nilmbench.sweep("redd-opm", workspace=markup_workspace, serial=True, progress=False, **settings)


@pytest.fixture(scope="module")
def browser():
    executable_path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable_path:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path)


def get_report_url(sweep):
    return (sweep.folder / "report.html").as_uri()


def open_report(browser, sweep, **page_options):
    page = browser.new_page(**page_options)
    page.goto(get_report_url(sweep))
    return page


@pytest.mark.parametrize("width", [1280, 390, 360])
def test_report_renders_offline_within_viewport(disaggregate_sweep, opm_sweep, browser, width):
    for sweep in (disaggregate_sweep, opm_sweep):
        page = browser.new_page(viewport={"width": width, "height": 800})
        events = []
        for event_name in ("console", "pageerror", "requestfailed", "request"):
            page.on(event_name, events.append)
        page.goto(get_report_url(sweep))
        assert [getattr(event, "url", event) for event in events] == [get_report_url(sweep)]
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("document.images.length > 1 && [...document.images].every(image => image.naturalWidth)")


def test_html_escapes_names(disaggregate_sweep, opm_sweep, browser):
    for sweep in (disaggregate_sweep, opm_sweep):
        page = open_report(browser, sweep)
        assert page.locator("script, b").count() == 1
        assert all(name in page.inner_text("body") for name in APPLIANCE_NAMES)


def test_figure_text_is_legible_on_phone(opm_sweep, browser):
    page = open_report(browser, opm_sweep, viewport=PHONE_VIEWPORT)
    min_image_width = page.evaluate("Math.min(...[...document.images].map(image => image.width))")
    assert min_image_width * 9 / (7 * 72) > 11  # the pixels of 9 pt text in a figure of 7 inches


def test_row_names_stay_visible_when_table_scrolls(opm_sweep, browser):
    page = open_report(browser, opm_sweep, viewport=PHONE_VIEWPORT)
    assert page.evaluate("document.querySelector('#table4 .scroll').scrollLeft = 999, scrollX") == 0
    assert 0 <= page.locator("#table4 td.name").first.bounding_box()["x"] < 30


def test_report_defines_models(opm_sweep, browser):
    assert re.search("CART: .*decision tree", open_report(browser, opm_sweep).inner_text(".terms"))


def test_viewer_draws_selected_model(disaggregate_sweep, browser):
    page = open_report(browser, disaggregate_sweep)
    images = []
    for model in ("co", MODEL_NAME):
        page.get_by_label("Model").select_option(model)
        page.get_by_text(f"Blue: {model}.").wait_for()
        images.append(page.locator("canvas").first.evaluate("canvas => canvas.toDataURL()"))
    assert images[0] != images[1]
    assert page.locator(".panels p").all_inner_texts() == APPLIANCE_NAMES


def test_report_command_reproduces_results(opm_sweep, markup_workspace, browser, tmp_path):
    arguments = shlex.split(open_report(browser, opm_sweep).inner_text("pre"))[1:]
    run_cli(*arguments, "--workspace", markup_workspace, "--out", tmp_path)
    assert pd.read_parquet(tmp_path / "results.parquet").equals(opm_sweep.results)


def test_csv_escapes_formulas(disaggregate_sweep):
    with (disaggregate_sweep.folder / "tables" / "scores.csv").open(encoding="utf-8") as file:
        fields = {field for row in csv.reader(file) for field in row}
    assert {"'=1+1", "<script>", "50%_a&b", "Kühlschrank"} <= fields
    assert not any(field.startswith("=") for field in fields)


def test_markdown_escapes_names(disaggregate_sweep):
    assert r"\<script\>" in (disaggregate_sweep.folder / "tables" / "scores.md").read_text("utf-8")


def test_file_names_are_sanitised(disaggregate_sweep):
    assert len(list((disaggregate_sweep.folder / "models").glob("*/model.json"))) == 3
    assert not any(character in path.name for path in disaggregate_sweep.folder.rglob("*") for character in "<>=%&$\\")


def test_pdf_font_omits_layout_tables():
    figure = Figure("name", "Title", lambda canvas: canvas.subplots().set_title("Kühlschrank"))
    pdf = figures.render_figure(figure, simulated=False, formats=["pdf"])["pdf"]
    streams = map(zlib.decompress, re.findall(rb"(?s)stream\n(x.*?)\nendstream", pdf))
    [font] = [TTFont(io.BytesIO(stream)) for stream in streams if stream.startswith(b"\0\1\0\0")]
    assert "udieresis" in font.getGlyphOrder()
    assert "GPOS" not in font


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles(disaggregate_sweep, opm_sweep, tmp_path):
    paths = [*disaggregate_sweep.folder.glob("tables/*.tex"), *opm_sweep.folder.glob("tables/*.tex")]
    long_table = Table("long", "Long", pd.DataFrame({"Row": range(700)}))
    body = "\\clearpage\n".join([*(path.read_text("utf-8") for path in paths), to_latex(long_table, long_table.title)])
    for expected_text in (r"50\%\_a\&b", r"\textless{}script", "Kühlschrank"):
        assert expected_text in body
    source = f"\\documentclass{{article}}\\usepackage{{booktabs,graphicx}}\\begin{{document}}\n{body}\\end{{document}}"
    (tmp_path / "paper.tex").write_text(source, "utf-8")
    process = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL
    )
    assert process.returncode == 0, process.stdout[-1500:]
    assert b"Float too large" not in process.stdout


def assert_ui_shows_runs(page, base_url, experiment_url):
    parent_name = "disaggregate on markup house 1"
    child_name = "co | <script>, chronological, markup house 1, 60 s | seed 0"
    page.goto(experiment_url)
    page.get_by_text(parent_name).first.wait_for()
    assert not page.get_by_text("Judges").count()  # an entry of the GenAI view
    experiment_id = re.search(r"/experiments/(\d+)", experiment_url)[1]
    response = page.request.post(f"{base_url}/api/2.0/mlflow/runs/search", data={"experiment_ids": [experiment_id]})
    run_ids = {run["info"]["run_name"]: run["info"]["run_id"] for run in response.json()["runs"]}
    assert len(run_ids) == 1 + 3 * len(APPLIANCE_NAMES)
    page.goto(f"{base_url}/#/experiments/{experiment_id}/runs/{run_ids[child_name]}")
    page.get_by_text(child_name).first.wait_for()
    page.get_by_text("rmse").first.wait_for()
    page.goto(f"{base_url}/#/experiments/{experiment_id}/runs/{run_ids[parent_name]}/artifacts")
    page.get_by_text("report.html").first.wait_for()


def test_mlflow_ui_serves_runs_until_interrupted(disaggregate_sweep, markup_workspace, browser):
    port = find_free_port()
    page = browser.new_page(viewport={"width": 1600, "height": 1200})
    page.route("**", lambda route: route.continue_() if "//127.0.0.1:" in route.request.url else route.abort())
    pipe_options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    arguments = build_command("ui", "--port", port, "--workspace", markup_workspace)
    with subprocess.Popen(arguments, env=BASE_ENVIRONMENT, start_new_session=True, **pipe_options) as server:
        try:
            experiment_url = next(line for line in server.stdout if line.startswith("  disaggregate: ")).split()[-1]
            wait_until(lambda: is_listening(port))
            assert_ui_shows_runs(page, f"http://127.0.0.1:{port}", experiment_url)
            page.close()
            os.killpg(server.pid, signal.SIGINT)
            assert "Traceback" not in server.communicate(timeout=60)[1]
        finally:
            kill_tree(server)
