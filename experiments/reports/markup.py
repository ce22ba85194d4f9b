"""Tables as Markdown and LaTeX, with users' text escaped."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from experiments.reports.page import Captions, Table

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "[": "{[}",  # after a line break, it and * would be read as the break's argument
    "*": "{*}",
}


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def _latex_character(character: str) -> str:
    if character in _LATEX:
        return _LATEX[character]
    # pdfLaTeX stops at a character that its fonts lack. They have ASCII letters with the common accents.
    base = unicodedata.normalize("NFD", character)[0]
    if base.isascii() and base.isprintable() and ord(character) <= 0xFF:
        return character
    return f"<U+{ord(character):04X}>".replace("<", _LATEX["<"]).replace(">", _LATEX[">"])


def _latex(text: str) -> str:
    return "".join(map(_latex_character, unicodedata.normalize("NFC", " ".join(text.split()))))


def markdown_table(header: Sequence[str], *rows: Sequence[str]) -> str:
    """The cells are Markdown already, so nothing is escaped."""
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def to_text(paragraphs: Mapping[str, str]) -> str:
    return "\n".join(f"{heading}\n\n{text}\n" for heading, text in paragraphs.items())


def to_markdown(heading: str, paragraphs: Mapping[str, str], tables: Mapping[str, Table]) -> str:
    """The paragraphs come first, each under its key."""
    parts, captions = [f"# {_markdown(heading)}"], Captions(repeats_notes=True)
    for title, text in paragraphs.items():
        parts += [f"## {_markdown(title)}", _markdown(text)]
    for title, table in tables.items():
        rows = ([*map(_markdown, row)] for row in (table.header, *table.rows))
        parts += [f"## {_markdown(title)}", markdown_table(*rows), _markdown(captions.of(table))]
    return "\n\n".join(parts) + "\n"


def to_latex(paragraphs: Mapping[str, str], tables: Mapping[str, Table]) -> str:
    """Returns a whole document, from which each `tabular` can be copied."""

    def line(cells: Iterable[str]) -> str:
        return " & ".join(map(_latex, cells)) + r" \\"

    lines = [r"\documentclass{article}", r"\usepackage[landscape,margin=15mm]{geometry}"]
    lines += [r"\usepackage{booktabs,graphicx}", r"\setlength{\parindent}{0pt}", r"\begin{document}"]
    for title, text in paragraphs.items():
        lines += ["", rf"\subsection*{{{_latex(title)}}}", _latex(text)]
    captions = Captions(repeats_notes=True)
    for title, table in tables.items():
        lines += ["", rf"\subsection*{{{_latex(title)}}}"]
        for start in range(0, len(table.rows), 30):  # a tabular cannot break across pages
            lines += [r"\sbox0{%", rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}", r"\toprule"]
            lines += [line(table.header), r"\midrule", *map(line, table.rows[start : start + 30]), r"\bottomrule"]
            lines += [
                r"\end{tabular}}",
                r"\ifdim\wd0>\linewidth\resizebox{\linewidth}{!}{\usebox0}\else\usebox0\fi",
                "",
            ]
        lines.append(rf"\smallskip {_latex(captions.of(table))}")
    return "\n".join([*lines, r"\end{document}", ""])
