"""`fwdfwd.report`: writes runs and sweeps as one self-contained HTML file."""

import base64
import re
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from fwdfwd.core.outputs import StrPath, check_replaceable, write_file
from fwdfwd.data.readers.sources import Source
from fwdfwd.errors import RunError, SettingsError
from fwdfwd.reports.content import Section
from fwdfwd.reports.inspection import Inspection, get_distinct_names
from fwdfwd.reports.redaction import redact_paths
from fwdfwd.reports.run_sections import compare_runs, describe_run
from fwdfwd.reports.style import FIGURE_SIGNATURE, render_figure
from fwdfwd.reports.sweep_sections import describe_sweep
from fwdfwd.runs.directory import CHECKPOINT, MANIFEST
from fwdfwd.runs.run import Run
from fwdfwd.sweeps.results import MARKER_FILE, REPORT_FILE, REPORT_SIGNATURE, VERDICTS, Sweep

MAX_DETAILED_RUNS = 6  # More runs than this are only compared.


def report(
    *subjects: Run | Sweep | StrPath,
    data: Source = None,
    out: StrPath | None = None,
    figures: str | None = None,
    include_contents: bool = False,
    overwrite: bool = False,
) -> Path:
    """Write an HTML report, and return its path.

    Args:
        subjects: Runs, directories of runs, sweeps or studies.
        data: Rows to use instead of the runs' test splits.
        out: The default is report.html, in a single subject's directory or else the current one.
        figures: "png" or "svg", to also save each figure in a directory beside the report.
        include_contents: Whether to show the contents and IDs of example table rows and texts.
            Otherwise they appear as row numbers.
        overwrite: Whether to replace files that fwdfwd did not write.
    """
    if any(isinstance(subject, list | tuple) for subject in subjects):
        raise SettingsError("Pass each subject as an argument of its own: report(*runs).")
    if not subjects:
        raise SettingsError("A report needs a run or a sweep.")
    if figures not in (None, "png", "svg"):
        raise SettingsError(f"figures can be png or svg, not {figures!r}.")
    directories = [s.path if isinstance(s, Run | Sweep) else Path(s).expanduser() for s in subjects]
    if files := [directory for directory in directories if directory.is_file()]:
        raise RunError(f"{files[0]} is a file. Pass the directory of a run or a sweep.")
    path = Path(out or (directories[0] if len(directories) == 1 else Path())).expanduser()
    path = path / REPORT_FILE if path.is_dir() else path
    sweeps = []
    run_paths = []
    for directory in directories:
        if (directory / MARKER_FILE).exists():
            sweeps.append(Sweep.load(directory))
        else:
            run_paths += _find_runs(directory)
    if sweeps and data is not None:
        raise SettingsError("--data is for runs, and not for a sweep.")
    check_replaceable(path, REPORT_SIGNATURE, overwrite)

    inspections = [Inspection.from_subject(run_path, data) for run_path in run_paths]
    subject_count = len(inspections) + len(sweeps)
    sections = []
    if len(inspections) > 1:
        sections.append(compare_runs([inspection.run for inspection in inspections]))
    if len(inspections) <= MAX_DETAILED_RUNS:
        for inspection, name in zip(inspections, get_distinct_names(run_paths), strict=True):
            heading = name if subject_count > 1 else ""
            sections.append(describe_run(inspection, heading, include_contents))
    for sweep in sweeps:
        sections += describe_sweep(redact_paths(sweep), include_contents)
    title = directories[0].resolve().name if len(directories) == 1 else f"{subject_count} runs"
    path.parent.mkdir(parents=True, exist_ok=True)
    if figures:
        _save_figures(sections, path.with_name(f"{path.stem}-figures"), figures, overwrite)
    write_file(path, _render_html(title, sections))
    return path


def _find_runs(directory: Path) -> list[Path]:
    """Return the runs in `directory`, or `directory` itself if it is a run or has none."""
    children = sorted(path.parent for path in directory.glob(f"*/{CHECKPOINT}"))
    return children if children and not (directory / MANIFEST).exists() else [directory]


def _render_html(title: str, sections: list[Section]) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.tests["figure"] = lambda body: isinstance(body, Figure)
    environment.filters["svg"] = _encode_svg
    page = environment.get_template("page.html")
    return page.render(title=title, sections=sections, verdicts=VERDICTS)


def _encode_svg(figure: Figure) -> str:
    """Return base64 for an <img>, where an SVG runs no script and shares no IDs with others."""
    return base64.b64encode(render_figure(figure, "svg")).decode()


def _save_figures(
    sections: list[Section], directory: Path, file_format: str, overwrite: bool
) -> None:
    figures: dict[Path, Figure] = {}
    for number, section in enumerate(sections, 1):
        for card in section.cards:
            if isinstance(card.body, Figure):
                prefix = f"{number} {section.title[:40]} " if len(sections) > 1 else ""
                name = prefix + card.title
                stem = re.sub(r"\W+", "-", name.lower()).strip("-")
                figures[directory / f"{stem}.{file_format}"] = card.body
    for path in figures:  # Check all first, so that a rejection changes no file.
        check_replaceable(path, FIGURE_SIGNATURE.encode(), overwrite)
    directory.mkdir(exist_ok=True)
    for path, figure in figures.items():
        write_file(path, render_figure(figure, file_format))
