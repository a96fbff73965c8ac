"""Formats a table as CSV, Markdown and LaTeX. Each format escapes users' text."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable

import pandas as pd

from nilmbench.reporting.elements import MeanWithDeviation, Table, format_cell

LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "“": "``",
    "”": "''",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    '"': "''",
}
LATEX_EXTRA_CHARACTERS = "ßæÆøØœŒłŁ°µ€£"  # supported by pdfLaTeX's default fonts, besides accented Latin letters
ROWS_PER_FLOAT = 32  # the rows that fit on a page, with the caption
FLOATS_PER_CLEARPAGE = 10  # LaTeX limits the number of pending floats


def escape_formula[T](value: T) -> T | str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula. Other values are unchanged."""
    if isinstance(value, str) and re.match(r"\s*[=+\-@]", value):
        return f"'{value}"
    return value


def to_csv(table: Table, simulated: bool) -> str:
    """Return `table` as CSV, with numbers at full precision. If `simulated`, a column `Data` says so."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    frame = _split_deviation_columns(table.frame.assign(Data="simulated") if simulated else table.frame)
    writer.writerow(map(escape_formula, frame.columns))
    for row in frame.itertuples(index=False):
        fields = [format_cell(value) if isinstance(value, tuple) or pd.isna(value) else value for value in row]
        writer.writerow(map(escape_formula, fields))
    return buffer.getvalue()


def _split_deviation_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Replace each column of `MeanWithDeviation` with two numeric columns."""
    columns = {}
    for name, cells in frame.items():
        columns[name] = cells
        if any(isinstance(cell, MeanWithDeviation) for cell in cells):
            columns[name] = cells.map(lambda cell: cell.mean if isinstance(cell, MeanWithDeviation) else cell)
            deviations = cells.map(lambda cell: cell.deviation if isinstance(cell, MeanWithDeviation) else None)
            columns[f"{name} ±"] = deviations
    return pd.DataFrame(columns)


def _format_markup_rows(table: Table, escape: Callable[[str], str], bold_template: str) -> list[list[str]]:
    """Return the escaped cells by row. `bold_template` has a %s for the text of a bold cell."""
    rows = []
    for cells, bold_mask in zip(table.format_cells(), table.get_bold_mask(), strict=True):
        pairs = zip(map(escape, cells), bold_mask, strict=True)
        rows.append([bold_template % text if is_bold else text for text, is_bold in pairs])
    return rows


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~#])", r"\\\1", " ".join(text.split()))


def to_markdown(table: Table, caption: str) -> str:
    """Return `table` as a Markdown table, between `caption` and its note."""
    header = [_escape_markdown(str(name)) for name in table.frame.columns]
    alignments = ["--:" if is_numeric else ":--" for is_numeric in table.get_numeric_mask()]
    rows = [header, alignments, *_format_markup_rows(table, _escape_markdown, "**%s**")]
    table_lines = [f"| {' | '.join(row)} |" for row in rows]
    lines = [f"**{_escape_markdown(caption)}**", "", *table_lines, "", _escape_markdown(table.note)]
    return "\n".join(lines).rstrip() + "\n"


def _escape_latex_character(character: str) -> str:
    if character in LATEX_ESCAPES:
        return LATEX_ESCAPES[character]
    # pdfLaTeX fails on a character that its default fonts lack, such as an ogonek, so its code point is written.
    base, *accents = list(unicodedata.normalize("NFD", character))
    is_latin = base.isascii() and ord(character) < 0x17F and "\N{COMBINING OGONEK}" not in accents
    if (is_latin or character in LATEX_EXTRA_CHARACTERS) and character.isprintable():
        return character
    return f"(U+{ord(character):04X})"


def _escape_latex(text: str) -> str:
    return "".join(map(_escape_latex_character, unicodedata.normalize("NFC", " ".join(text.split()))))


def _format_latex_header(name: str, alignment: str) -> str:
    """Wrap a column header at 12 characters, so that a wide table stays legible when it is scaled to the page."""
    lines = re.findall(r"\S.{0,11}(?=\s|$)|\S+", name)
    return rf"\shortstack[{alignment}]{{" + r"\\".join(map(_escape_latex, lines)) + "}"


def to_latex(table: Table, caption: str) -> str:
    """Return `table` as LaTeX. A float cannot span pages, so a long table is split into several with one number."""
    rows = [" & ".join(row) + r" \\" for row in _format_markup_rows(table, _escape_latex, r"\textbf{%s}")]
    alignments = "".join("r" if is_numeric else "l" for is_numeric in table.get_numeric_mask())
    header = " & ".join(map(_format_latex_header, map(str, table.frame.columns), alignments, strict=True)) + r" \\"
    title = _escape_latex(re.sub(r"^Table [0-9]+[.] ", "", caption))
    lines = [r"% Needs \usepackage{booktabs,graphicx}"]
    for float_index, first_row in enumerate(range(0, len(rows), ROWS_PER_FLOAT)):
        if float_index == 0:
            caption_lines = [rf"\caption{{{title}. {_escape_latex(table.note)}}}", rf"\label{{tab:{table.name}}}"]
        else:
            caption_lines = [r"\addtocounter{table}{-1}", rf"\caption[]{{{title} (continued).}}"]
            if float_index % FLOATS_PER_CLEARPAGE == 0:
                lines.append(r"\clearpage")
        lines += [
            r"\begin{table}[htbp]",
            r"\centering",
            *caption_lines,
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignments}}}",
            r"\toprule",
            header,
            r"\midrule",
            *rows[first_row : first_row + ROWS_PER_FLOAT],
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
        ]
    return "\n".join(lines) + "\n"
