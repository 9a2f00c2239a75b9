"""The TRIPOD+AI checklist (Collins et al., BMJ 2024;385:e078378), with a study's own answers."""

from collections.abc import Iterator, Sequence
from importlib.metadata import version

from molpath_platform.assets.studies.report.calibration_section import build_calibration_sections
from molpath_platform.assets.studies.report.results import StudyResults
from molpath_platform.exports.paper.population import CohortPopulation, PatientGroup
from molpath_platform.reports.content import Report, ReportTable
from molpath_platform.reports.findings import SITE
from molpath_platform.reports.formatting import format_count
from molpath_platform.reports.verdict import SHIFT

type _Answer = tuple[str, str, str]
"""An item's number, what the project knows about it, and what the authors must still add."""

_TOPIC_BY_ITEM = {
    "1": "Title: kind of study, population and outcome",
    "2": "Abstract",
    "3a": "Clinical context and existing models",
    "3b": "Intended population, use and users",
    "3c": "Known inequalities in health",
    "4": "Aims: development, evaluation or both",
    "5a": "Where the data came from",
    "5b": "Period of recruitment and follow-up",
    "6a": "Care setting and centres",
    "6b": "Who was eligible",
    "6c": "Treatments",
    "7": "Preprocessing and quality control",
    "8a": "Definition of the outcome",
    "8b": "Who assessed the outcome",
    "8c": "Blinding of the outcome's assessment",
    "9a": "How predictors were chosen",
    "9b": "Definition of the predictors",
    "9c": "Who assessed the predictors",
    "10": "Reason for the sample size",
    "11": "Missing data",
    "12a": "Use and partition of the data",
    "12b": "Transformation of predictors",
    "12c": "Model type, tuning and internal validation",
    "12d": "Handling of differences between centres",
    "12e": "Measures and plots of performance",
    "12f": "Method of any model update",
    "12g": "How predictions were computed for evaluation",
    "13": "Handling of class imbalance",
    "14": "Steps towards fairness",
    "15": "Output of the model, and its thresholds",
    "16": "Differences between development and evaluation data",
    "17": "Ethics approval and consent",
    "18a": "Funding",
    "18b": "Competing interests",
    "18c": "Protocol",
    "18d": "Registration",
    "18e": "Access to the data",
    "18f": "Access to the code",
    "19": "Involvement of patients and the public",
    "20a": "Flow of patients",
    "20b": "Characteristics of the patients",
    "20c": "Evaluation patients beside development patients",
    "21": "Patients and events in each analysis",
    "22": "Access to the full model",
    "23a": "Performance, with intervals and by subgroup",
    "23b": "Variation of performance between centres",
    "24": "Results of any model update",
    "25": "Interpretation",
    "26": "Limitations",
    "27a": "Poor or missing input in use",
    "27b": "What users must do and know",
    "27c": "Further research",
}
_OUTPUT_BY_KIND = {
    "classes": "A calibrated probability of each class, a call and a prediction set.",
    "number": "A number.",
    "survival": "A risk score, which ranks patients and is not a probability of survival.",
    "none": "The membership of a group.",
}
_NOTE = (
    "The item numbers are those of TRIPOD+AI (Collins et al., BMJ 2024;385:e078378), and the "
    "topics are short paraphrases. Check each answer against the full wording, and submit the "
    "official form."
)


def build_checklist(
    study: StudyResults, report: Report, populations: Sequence[CohortPopulation]
) -> ReportTable:
    """Build a row for every item, whose status is `filled`, `partly filled` or `open`.

    Args:
        study: The study's results.
        report: Its report, whose methods text and findings are quoted.
        populations: The patients of each of its cohorts.
    """
    groups = [group for population in populations for group in population.groups]
    answers = {
        item: (answer, remainder)
        for item, answer, remainder in (
            *_answer_data_items(study, populations, groups),
            *_answer_model_items(study, report),
            *_answer_result_items(study, report, groups),
        )
    }
    rows = []
    for item, topic in _TOPIC_BY_ITEM.items():
        answer, remainder = answers.get(item, ("", ""))
        status = "open" if not answer else "partly filled" if remainder else "filled"
        rows.append([item, topic, status, answer, remainder if answer else "The whole item."])
    header = ["Item", "Topic", "Status", "From the project", "For the authors to add"]
    return ReportTable("TRIPOD+AI checklist", header, rows, note=_NOTE)


def _answer_data_items(
    study: StudyResults, populations: Sequence[CohortPopulation], groups: Sequence[PatientGroup]
) -> Iterator[_Answer]:
    settings = study.study
    names = dict.fromkeys(item.target.name for item in study.targets if item.target.members)
    outcomes = ", ".join(study.display.get_name(name or "morphological groups") for name in names)
    activity = "Evaluation of an existing" if settings.model else "Development and evaluation of a"
    aim = f"{activity} model that predicts {outcomes} from H&E slides."
    yield "1", aim, "The population."
    yield "4", aim, "The clinical question."
    sources = (
        f"{study.display.get_name(name)} "
        f"({'development' if name in settings.train and not settings.model else 'evaluation'})"
        for name in settings.cohorts
    )
    yield "5a", f"Cohorts: {', '.join(sources)}.", "Their origin, and how representative they are."
    site_counts = [
        f"{_format_group(study, group)}: {format_count(count, 'site')}."
        for group in groups
        if (count := group.labels["site"].drop_nulls().n_unique())
    ]
    yield "6a", " ".join(site_counts), "The setting and the locations."
    conditions = [("The study", settings.where)]
    conditions += (
        (f"Cohort {name}", study.config.cohorts[name].where) for name in settings.cohorts
    )
    selection = " ".join(f"{name} was limited to {text}." for name, text in conditions if text)
    answer = f"{selection} A patient needed a usable slide. figures/patient_flow lists exclusions."
    yield "6b", answer.strip(), "The criteria by which the cohorts were assembled."
    yield "8a", f"{outcomes}. table_1.csv gives the distribution.", "How and when it was assessed."
    predictors = "Features that were computed automatically from H&E slides."
    if settings.covariates:
        predictors += f" Clinical: {', '.join(map(study.display.get_name, settings.covariates))}."
    yield "9a", predictors, "Why these were chosen."
    yield (
        "9b",
        f"{predictors} See methods.md.",
        "Staining, scanners, and when the tissue was taken.",
    )
    sizes = " ".join(
        f"{_format_group(study, group)}: {format_count(len(group.patient_ids), 'patient')}."
        for group in groups
    )
    yield "10", sizes, "Why that number suffices."
    omissions = " ".join(
        f"{study.display.get_name(population.cohort)}, {reason}: {format_count(count, 'patient')}."
        for population in populations
        for reason, count in population.omitted_counts.items()
    )
    answer = (
        "Outcomes were not imputed, and a patient without one was not analysed for that target."
    )
    yield "11", f"{answer} {omissions} table_1.csv counts missing values.", "Why they are missing."
    yield "21", f"{sizes} table_1.csv gives their outcomes.", ""


def _answer_model_items(study: StudyResults, report: Report) -> Iterator[_Answer]:
    model = study.model
    inputs_text, training_text, *_ = report.methods
    software = f"MolPath {version('molpath-platform')}"
    yield "7", inputs_text, "Whether quality differed between groups of patients."
    yield "12a", training_text, ""
    yield "12b", study.method.describe(study.targets[0].options), ""
    yield "12c", training_text, "Why this type of model was chosen."
    if _find_findings(report, SITE):
        answer = "Performance was also measured among patients of the same site. See methods.md."
        yield "12d", answer, ""
    yield "12e", "methods.md defines the measures, and README.md lists the plots.", ""
    calibration_text = " ".join(
        dict.fromkeys(
            section.methods
            for target in study.targets
            for section in build_calibration_sections(target)
        )
    )
    yield "12f", calibration_text or "The model was not updated for the evaluation data.", ""
    yield "12g", f"By {software}, with version {model.version} of the model.", ""
    kinds = dict.fromkeys(target.kind for target in model.targets)
    outputs = " ".join(_OUTPUT_BY_KIND[kind] for kind in kinds)
    if "classes" in kinds:
        answer = "Probabilities were calibrated on patients held out from training. See methods.md."
        yield "13", answer, "Any weighting or sampling of classes in the method, and its reason."
        answer = f"{outputs} methods.md defines the thresholds. {calibration_text}"
        yield "15", answer.strip(), "The clinical reason for the thresholds."
    else:
        yield "15", outputs, ""
    if study.study.subgroups:
        columns = ", ".join(study.display.get_name(item.column) for item in study.study.subgroups)
        yield "14", f"Performance was compared between the levels of {columns}.", "The rationale."
    answer = f"The analysis is defined by molpath.yaml, and runs in {software}."
    yield "18f", answer, "Where both can be obtained."
    answer = "The command molpath export model writes the model with its preprocessing."
    yield "22", answer, "Where it is deposited, and under which terms."
    answer = (
        "A slide that fails quality control gets no prediction, and its reason is reported. A "
        "slide or a cohort that is unlike the training data is flagged."
    )
    yield "27a", answer, "What a user should then do."
    if calibration_text:
        yield "24", "tables/ has the results after the update. See also 23a.", ""


def _answer_result_items(
    study: StudyResults, report: Report, groups: Sequence[PatientGroup]
) -> Iterator[_Answer]:
    yield "16", _find_findings(report, SHIFT), "Differences of setting, eligibility and outcome."
    yield "20a", "figures/patient_flow, with the outcomes in table_1.csv.", ""
    yield "20b", "table_1.csv.", "Key dates and treatments."
    if len(groups) > 1:
        remainder = "The development patients of the existing model." if study.study.model else ""
        yield "20c", "table_1.csv has a column for each cohort and role.", remainder
    headlines = " ".join(
        f"{item.label}: {item.value}{f' ({item.detail})' if item.detail else ''}."
        for item in report.summary.headlines
    )
    if any(target.kind != "none" for target in study.model.targets):
        remainder = "" if study.study.subgroups else "Results for key subgroups: set subgroups."
        yield "23a", f"{headlines} See tables/ and figures/.".strip(), remainder
    has_site_results = any(item.column.casefold() == "site" for item in study.study.subgroups)
    remainder = "" if has_site_results else "The result of each site: add site to subgroups."
    yield "23b", _find_findings(report, SITE), remainder


def _find_findings(report: Report, topic: str) -> str:
    """Return the summary's findings on `topic`."""
    findings = (finding for finding, _ in report.summary.findings)
    return " ".join(item.text for item in findings if item.topic == topic)


def _format_group(study: StudyResults, group: PatientGroup) -> str:
    return f"{study.display.get_name(group.cohort)}, {group.split_title}"
