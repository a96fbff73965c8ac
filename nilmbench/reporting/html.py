"""Renders a report's files: tables/, figures/ and a self-contained report.html."""

import base64
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import jinja2

from nilmbench.reporting.elements import Report
from nilmbench.reporting.figures import render_figure
from nilmbench.reporting.table_formats import to_csv, to_latex, to_markdown
from nilmbench.reporting.trace_viewer import encode_traces
from nilmbench.version import __version__


def render_report(report: Report) -> dict[str, str | bytes]:
    """Return the content of each of the report's files, by relative path."""
    files: dict[str, str | bytes] = {}
    for table in report.all_tables:
        caption = report.format_caption(table)
        files[f"tables/{table.name}.csv"] = to_csv(table, report.simulated)
        files[f"tables/{table.name}.md"] = to_markdown(table, caption)
        files[f"tables/{table.name}.tex"] = to_latex(table, caption)
    encoded_images = {}
    for figure in report.figures:
        contents = render_figure(figure, report.simulated)
        for extension, content in contents.items():
            files[f"figures/{figure.name}.{extension}"] = content
        encoded_images[figure.name] = base64.b64encode(contents["png"]).decode()
    files["report.html"] = _render_page(report, encoded_images)
    return files


def _render_page(report: Report, encoded_images: Mapping[str, str]) -> str:
    template_source = Path(__file__).with_name("page.html").read_text("utf-8")
    script = Path(__file__).with_name("page.js").read_text("utf-8")
    # The page's Content-Security-Policy allows only the script with this hash.
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    template = jinja2.Environment(autoescape=True).from_string(template_source)
    return template.render(
        report=report,
        images=encoded_images,
        version=__version__,
        traces_json=json.dumps(encode_traces(report.traces)) if report.traces else None,
        script=script,
        script_hash=script_hash,
    )
