"""Write a report's page and its figures."""

from molpath_platform.engine.context import StepContext
from molpath_platform.engine.steps import StepOutput
from molpath_platform.files import write_bytes
from molpath_platform.paths import REPORTS_NAME
from molpath_platform.reports.content import Report
from molpath_platform.reports.figures.rendering import render_formats
from molpath_platform.reports.page import render_page


def write_report(
    context: StepContext, report: Report, page_name: str, project_url: str | None = None
) -> StepOutput:
    """Write a page and its figures, and delete the files that only the step's last run wrote.

    Args:
        context: The context of the report's step.
        report: The content.
        page_name: The page is `reports/<page_name>.html`, and its figures are in a directory of
            that name.
        project_url: The link to the project page, if this is another page.
    """
    project = context.project
    output_directory = project.root / REPORTS_NAME
    files = {}
    svg_by_figure_id = {}
    previews = {}
    for stem, figure in report.iter_figures():
        file_formats = ("svg", "png") if figure.is_preview else ("svg",)
        images = render_formats(figure, file_formats, simulated=report.simulated)
        files[output_directory / page_name / f"{stem}.svg"] = images["svg"]
        svg_by_figure_id[id(figure)] = images["svg"]
        if figure.is_preview:
            previews[figure.title] = images["png"]
    page_path = output_directory / f"{page_name}.html"
    files[page_path] = render_page(report, svg_by_figure_id, project_url).encode()
    for path, content in files.items():
        write_bytes(path, content)
    if previous_record := project.store.get_record(context.step.id):
        for path in {project.root / file for file in previous_record.files} - files.keys():
            path.unlink(missing_ok=True)
    data = {"report": project.store.get_relative_path(page_path)}
    return StepOutput(data=data, files=list(files), pictures=previews)
