"""Resolve how an analysis's groups are named in tables and figures."""

from molpath_platform.config.analyses import Grouping
from molpath_platform.config.outcomes import Outcome
from molpath_platform.config.schema import Config
from molpath_platform.config.studies import Number, Study
from molpath_platform.methods.registry import resolve_study_name
from molpath_platform.reports.analysis_labels import AnalysisLabels


def build_labels(config: Config, analysis_name: str, analysis: Grouping) -> AnalysisLabels:
    """Return the labels of the survival or association `analysis`, named `analysis_name`."""
    study_by_covariate = {
        name: study_name
        for name in analysis.covariates
        if (study_name := resolve_study_name(config, name))
    }
    subjects = {
        name: name.partition(".")[2].replace("_", " ")
        or _get_subject(config.studies[study_name], analysis)
        or study_name
        for name, study_name in study_by_covariate.items()
    }
    if len(set(subjects.values())) < len(subjects):
        # Two studies of one target can be told apart only by their names.
        subjects = {name: name for name in subjects}
    return AnalysisLabels(analysis_name, analysis, subjects, config.display)


def _get_subject(study: Study, analysis: Grouping) -> str | None:
    """Return what `study` predicts for `analysis`, or None if it has no target."""
    target = study.target
    if isinstance(target, Outcome):
        return "risk"
    if isinstance(target, Number):
        return target.numeric
    if isinstance(target, tuple) and len(target) <= 1:
        return next(iter(target), None)
    return analysis.target
