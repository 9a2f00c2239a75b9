"""The model card of an exported model: training data, input, results and limits."""

from collections.abc import Iterator
from importlib.metadata import version

from molpath_platform.assets.plan import LABELS, SLIDES, format_study_key
from molpath_platform.assets.studies.training_data import load_current_model
from molpath_platform.config.manifest import Manifest
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.steps import format_step_id
from molpath_platform.exports.markdown import escape_markdown, format_markdown_table
from molpath_platform.methods.registry import METHODS
from molpath_platform.reports.content import ReportTable
from molpath_platform.reports.metric_tables import build_metric_tables
from molpath_platform.studies.model_store import StoredModel

NO_MODEL_REASON = "The training data did not support a model for this target."
_LIMITS = """\
- It is for research, not for diagnosis.
- It was trained only on the tissue, stains and scanners above. Validate it on your own labelled
  slides, and distrust a slide that is marked `unfamiliar`, or a cohort that is marked as shifted.
- Probabilities and prediction sets hold for the mix of classes of the patients that calibrated
  them. For another hospital, set `calibrate_on`.
- It names no patient. It holds hashes of its training and calibration slides, so that their labels
  do not bias your metrics and analyses, but cannot tell other slides of the same patients. Its
  weights, thresholds and feature means are derived from patient data: share them under the terms
  of that data."""


def render_model_card(context: StepContext, study_name: str, manifest: Manifest) -> str:
    """Render the model card as Markdown.

    Args:
        context: Read access to the project's results.
        study_name: The study whose current model is described.
        manifest: The manifest of the export.
    """
    model = load_current_model(context, study_name)
    method = METHODS[model.method]
    sections = [f"# {escape_markdown(study_name)}"]
    if manifest.simulated:
        sections.append("**Trained on simulated data. It says nothing about real patients.**")
    sections += [
        f"`{model.method}`, version `{model.version}`, trained on {model.trained_at[:10]} and "
        f"exported by MolPath {version('molpath-platform')}.",
        method.describe(method.Options.model_validate(model.options)),
        "Use it with `molpath predict THIS_DIRECTORY SLIDE`, or as a study's `model`.",
        "## Data",
        *map(format_markdown_table, _build_data_grids(context, study_name, model)),
        "## Input",
        format_markdown_table(
            ReportTable("", ["Setting", "Value"], list(_build_input_rows(model, manifest)))
        ),
        *_format_calibrations(model, manifest),
        "## Results",
        *_format_results(context, study_name, model),
        "## Limits",
        _LIMITS,
    ]
    return "\n\n".join(sections) + "\n"


def _build_data_grids(
    context: StepContext, study_name: str, model: StoredModel
) -> Iterator[ReportTable]:
    targets = [
        [
            target.title,
            target.kind,
            ", ".join(target.classes),
            NO_MODEL_REASON if target.reason else target.n_patients,
        ]
        for target in model.targets
        if not target.variant.is_part
    ]
    yield ReportTable("", ["Target", "Kind", "Classes", "Patients"], targets)
    rows = []
    for cohort in context.project.config.studies[study_name].train:
        labels = context.read_table(format_step_id(LABELS, cohort), "labels", study=study_name)
        slides = context.read_table(format_step_id(SLIDES, cohort), "slide_files", status="ok")
        resolutions = ", ".join(
            f"{mpp:g}" for mpp in slides["mpp"].drop_nulls().round(2).unique().sort()
        )
        formats = ", ".join(slides["format"].unique().sort())
        rows.append(
            [
                cohort,
                labels["patient_id"].n_unique(),
                labels["site"].drop_nulls().n_unique() or "",
                formats,
                resolutions,
            ]
        )
    if rows:  # An imported model has no training cohort in this project.
        yield ReportTable("", ["Training cohort", "Patients", "Sites", "Formats", "µm/px"], rows)


def _build_input_rows(model: StoredModel, manifest: Manifest) -> Iterator[list[str]]:
    yield from ([key, value] for key, value in model.contract.items() if value is not None)
    if "mpp" not in model.contract:
        yield ["files", "ready-made features, from the same encoder and tiles"]
    yield from (
        ["gate", f"{gate_name} ({gate.kind})"] for gate_name, gate in manifest.gates.items()
    )
    if manifest.has_encoder_plugin:
        yield ["encoder's files", "not included: it is a plugin, which your config must name"]
    elif manifest.encoder and not manifest.encoder_folder:
        yield [
            "encoder's files",
            "not included, as their licence forbids; they are fetched from the hub",
        ]


def _format_calibrations(model: StoredModel, manifest: Manifest) -> Iterator[str]:
    rows = []
    for calibration in manifest.calibrations:
        for index, target in calibration.targets.items():
            fit = target.final
            call = ""
            if fit.threshold and (rule := calibration.threshold):
                call = (
                    f"{model.targets[index].classes[fit.threshold.class_index]} from a probability "
                    f"of {fit.threshold.probability:.3g}, for a {rule.metric} of {rule.rate:g}"
                )
            cohorts = ", ".join(calibration.cohorts)
            is_recalibrated = "yes" if fit.recalibration else "no"
            rows.append(
                [model.targets[index].title, cohorts, fit.patient_count, is_recalibrated, call]
            )
    if rows:
        yield "## Calibration"
        header = ["Target", "Fitted to", "Patients", "Recalibrated", "Threshold"]
        yield format_markdown_table(ReportTable("", header, rows))


def _format_results(context: StepContext, study_name: str, model: StoredModel) -> Iterator[str]:
    metrics_key = format_study_key(study_name, "metrics")
    record = context.records[metrics_key]
    if (
        record is None
        or record.data["model_version"] != model.version
        or not record.rows["metrics"]
    ):
        yield "None: it has no target, or has not been scored on labelled patients."
        return
    yield "By patient, with 95% intervals. Cross-validated figures are those of the fold models."
    for target in model.targets:
        if not target.members or target.variant.is_part:
            continue
        metrics = context.read_table(metrics_key, "metrics").filter(target.row_filter)
        baselines = context.read_table(metrics_key, "baselines").filter(target.row_filter)
        yield f"### {escape_markdown(target.title)}"
        yield from map(format_markdown_table, build_metric_tables(metrics, baselines))
