"""The step that writes the project page: the studies' verdicts, and the analyses by a column."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from molpath_platform.assets.plan import (
    format_association_key,
    format_study_key,
    format_survival_key,
)
from molpath_platform.config.analyses import Grouping
from molpath_platform.config.schema import Config
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import Asset, Step, StepOutput, depend_on_whole
from molpath_platform.methods.registry import resolve_study_name
from molpath_platform.reports.content import Cell, Report, ReportTable, Section, Summary

PROJECT_REPORT = "project_report"
_HEADER = ("Study", "Method", "Result", "Verdict")


def build_project_report_steps(project: Project) -> Iterator[Step]:
    """Yield the step of the project page, if `project` has a study or an analysis."""
    config = project.config
    analysis_ids = list_analysis_ids(config, None)
    parent_ids = [*(format_study_key(name, "report") for name in config.studies), *analysis_ids]
    if not parent_ids:
        return
    description = (
        "The studies' verdicts, and the analyses that belong to no study: "
        f"reports/{get_project_page_name(config)}.html."
    )
    asset = Asset(PROJECT_REPORT, description, "results", kinds=("matplotlib",))
    settings: dict[str, object] = {
        "methods": {name: study.method for name, study in config.studies.items()},
        "simulated": config.simulated,
    }
    settings |= get_analysis_settings(config, None)
    yield Step(
        asset,
        None,
        _materialize_project_report,
        depend_on_whole(*parent_ids),
        settings,
        optional=frozenset(parent_ids),
    )


def get_project_page_name(config: Config) -> str:
    """Return the stem of the project page's file, which no study of `config` can have."""
    return "project.index" if "index" in map(str.casefold, config.studies) else "index"


def list_analysis_ids(config: Config, study_name: str | None) -> list[str]:
    """Return the analysis steps by the predictions of `study_name`, or for None by a column."""
    return list(_select_analyses(config, study_name))


def get_analysis_settings(config: Config, study_name: str | None) -> dict[str, object]:
    """Return the settings that the sections of `list_analysis_ids` state, and the display names."""
    analyses = _select_analyses(config, study_name)
    return {"display": config.display.model_dump()} | {
        key: analysis.model_dump() for key, analysis in analyses.items()
    }


def _select_analyses(config: Config, study_name: str | None) -> dict[str, Grouping]:
    analyses: dict[str, Grouping] = {
        format_survival_key(name): analysis for name, analysis in config.survival.items()
    }
    analyses |= {
        format_association_key(name): analysis for name, analysis in config.associations.items()
    }
    return {
        key: analysis
        for key, analysis in analyses.items()
        if resolve_study_name(config, analysis.by) == study_name
    }


def build_project_report(context: StepContext) -> Report:
    """Build the content of the project page from `context`, which has the step's parents."""
    config = context.project.config
    sections: list[Section] = []
    if list_analysis_ids(config, None):
        from molpath_platform.assets.studies.report.analysis_sections import build_analysis_sections

        sections += build_analysis_sections(context, None)
    records = {name: context.records[format_study_key(name, "report")] for name in config.studies}
    rows = [
        _build_study_row(config, name, record.data if record else None)
        for name, record in records.items()
    ]
    summary = Summary(
        findings=[(finding, section) for section in sections for finding in section.findings],
        tables=[ReportTable("", _HEADER, rows)],
    )
    simulated = config.simulated or any(
        record.data.get("simulated") for record in records.values() if record
    )
    methods = [section.methods for section in sections if section.methods]
    return Report("Project", "Studies and analyses", summary, sections, methods, simulated)


def _build_study_row(config: Config, name: str, data: dict[str, Any] | None) -> list[object]:
    title = config.display.get_name(name)
    method = config.studies[name].method
    if data is None:
        return [
            title,
            method,
            None,
            Cell("No report: the study failed or has not been run.", status="fail"),
        ]
    link = Cell(title, f"{quote(name)}.html")
    # A report that an earlier release wrote has no verdict.
    return [
        link,
        method,
        data.get("result"),
        Cell(data.get("verdict", ""), status=data.get("status")),
    ]


def _materialize_project_report(context: StepContext) -> StepOutput:
    from molpath_platform.assets.studies.report.writer import write_report

    return write_report(
        context, build_project_report(context), get_project_page_name(context.project.config)
    )
