"""What a paper needs of a report: its methods, tables and figures as files, and a list for the authors."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from capsnets.formats.atomic import write_atomically
from capsnets.formats.tables import to_csv
from experiments.reports.markup import to_latex, to_markdown, to_text
from experiments.reports.page import Checklist, Page, Picture, Subheading, Table
from experiments.runs.files import write_text

FILES_NOTE = "For a paper, all of this is also in methods.txt, tables.tex, tables/ and figures/."
_INTRODUCTION = (
    "The data cannot say the following, so the authors must. The list follows two checklists, which journals may ask "
    "for in full: CLAIM (Tejani et al., Radiology: Artificial Intelligence, 2024; doi:10.1148/ryai.240300) and "
    "TRIPOD+AI (Collins et al., BMJ, 2024; doi:10.1136/bmj-2023-078378)."
)
_FOR_AUTHORS = {
    "Purpose": "Say who would use the model, for which patients, and at which point in their care.",
    "Design and setting": "Say whether the data were collected for this study, where, and between which dates.",
    "Eligibility": "Say which patients were included, and how many were excluded before the data were put together.",
    "Reference standard": "Say how each label was established, by whom, and whether they had seen these images.",
    "Agreement of readers": "If people labelled the images, report their experience and how disputes were settled.",
    "Sample size": "Give the reason for the number of patients, such as the width of interval that you aimed at.",
    "Acquisition": "Name the scanners and protocols, and any cropping, conversion or de-identification.",
    "Missing data": "Say why values or labels are missing, and whether those patients differ from the others.",
    "Plan": "Say which models, thresholds and subgroups were planned, and what else was tried on these data.",
    "Fairness": "Say which groups of patients matter here, and which of them are too few to judge.",
    "Comparison with practice": "Set the result beside the usual test, and say what happens to a referred case.",
    "Ethics": "State approval, consent, registration, funding, conflicts of interest and patients' involvement.",
    "Openness": "Say where the protocol, the data, the code and the model can be had.",
}
_OF_A_STUDY = "External validation", "Test on another site's patients with task=eval, or say why that was not done."
_OF_A_VALIDATION = (
    "Differences from development",
    "Say how these patients, scanners and labels differ from the training data's.",
)


def write_for_paper(page: Page, folder: Path, methods: Mapping[str, str], is_external: bool) -> None:
    """Writes the page's tables and figures so far. The page gains the methods and the authors' list."""
    items = list(page.items())
    tables: dict[str, Table] = {}
    for section, item in items:
        if isinstance(item, Table):
            title = item.title or section
            tables[f"{title}: {item.key}" if title in tables else title] = item
    write_text(folder / "methods.txt", to_text(methods))
    write_text(folder / "tables.md", to_markdown(page.title, methods, tables))
    write_text(folder / "tables.tex", to_latex(methods, tables))
    for table in tables.values():
        cells = pd.DataFrame([table.header, *table.rows], dtype=object)  # two columns may have one title
        write_atomically(folder / "tables" / f"{table.key}.csv", to_csv(cells, header=False))
    for _, item in items:
        if isinstance(item, Picture) and item.drawing:
            for format in "pdf", "svg":
                write_atomically(folder / "figures" / f"{item.key}.{format}", item.drawing.render(format))
    needs = [*_FOR_AUTHORS.items(), _OF_A_VALIDATION if is_external else _OF_A_STUDY]
    lines = [f"- [ ] **{topic}.** {need}" for topic, need in needs]
    write_text(folder / "checklist.md", "\n".join(["# For the authors to add", "", _INTRODUCTION, "", *lines, ""]))
    for heading, text in methods.items():
        page.add("Methods", Subheading(heading), text)
    page.add("For the authors to add", _INTRODUCTION, Checklist(needs))
