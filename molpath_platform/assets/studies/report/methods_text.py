"""The methods paragraph of a report, generated from the config, model and library versions."""

from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import version

from molpath_platform.assets.studies.report.results import StudyResults
from molpath_platform.config.display import Display
from molpath_platform.config.schema import Config
from molpath_platform.config.studies import Study
from molpath_platform.config.tiles import Tiles
from molpath_platform.methods.common.tile_gate import get_gate_threshold
from molpath_platform.methods.registry import METHODS, resolve_study
from molpath_platform.reports.content import Section
from molpath_platform.stats.score_metrics import MIN_CLASS_SIZE_FOR_BOOTSTRAP
from molpath_platform.studies.evaluation import BOOTSTRAP_RESAMPLES
from molpath_platform.studies.model_store import StoredModel

_LIBRARY_TITLES = {"numpy": "NumPy", "scipy": "SciPy", "torch": "PyTorch", "lifelines": "lifelines"}


def build_methods_paragraphs(results: StudyResults, sections: Sequence[Section]) -> list[str]:
    """Build the paragraphs that describe how the `results` in `sections` were computed."""
    config = results.config
    model = results.model
    method = results.method
    input_spec = results.asset_plan.input_spec_by_study.get(results.name)
    tiles = results.asset_plan.tilings[input_spec.tiling] if input_spec else None
    study = resolve_study(config, results.study)
    paragraphs: list[Iterable[str]] = [
        [
            *(["All slides and patients are simulated."] if results.simulated else []),
            *_describe_inputs(config, model, tiles),
        ],
        [
            *method.get_study_warnings(study, config),
            method.describe(method.Options.model_validate(model.options)),
            *_describe_training(study, model, results.display),
        ],
        _describe_statistics(model)
        if any(target.evaluation_sets for target in results.targets)
        else (),
        dict.fromkeys(section.methods for section in sections if section.methods),
        [_describe_software(model, config.seed)],
    ]
    return [text for sentences in paragraphs if (text := " ".join(sentences))]


def _describe_inputs(config: Config, model: StoredModel, tiles: Tiles | None) -> Iterator[str]:
    method = METHODS[model.method]
    signature = model.contract
    if tiles is None:
        yield (
            "Each slide was represented by ready-made tile features "
            f"({signature['n_features']} values a tile)."
        )
        return
    yield (
        f"Slides were cut into {tiles.size_px} px tiles at {tiles.mpp:g} µm/px. Tiles with less "
        f"than {tiles.min_tissue:.0%} tissue, or with pen, padding or blur, were rejected."
    )
    if tiles.pen_circles == "require":
        yield "Only tissue that was circled in pen was used."
    elif tiles.pen_circles == "prefer":
        yield "On slides with a circle in pen, only the circled tissue was used."
    if tiles.max_per_slide:
        yield f"Up to {tiles.max_per_slide} tiles a slide were sampled evenly over the tissue."
    if tiles.has_white_balance:
        yield "Each slide was white-balanced on its glass."
    if tiles.stain != "none":
        yield f"Stain was normalised by {tiles.stain.title()}'s method, fitted once a slide."
    gates = [config.gates[gate_name] for gate_name in tiles.gates]
    for gate in gates:
        threshold = get_gate_threshold(gate)
        yield f"Only tiles that a {gate.kind} gate scored above {threshold:g} were kept."
    if "nuclei" in method.inputs:
        uses_label_images = signature["segmentation"] == "label images"
        source = "taken from label images" if uses_label_images else "segmented by a small U-Net"
        yield f"Nuclei were {source}, and measured on the normalised tiles."
    if encoder := signature["encoder"]:
        yield f"Tiles were embedded with {encoder} ({signature['n_features']} values)."


def _describe_training(study: Study, model: StoredModel, display: Display) -> Iterator[str]:
    if study.init_from:
        sites = ", nor were their sites" if study.split == "site" else ""
        yield (
            f"It started from the network of {study.init_from}. Patients who trained that network "
            f"were not used for validation{sites}."
        )
    training_cohorts = ", ".join(map(display.get_name, study.train))
    if study.model:
        yield f"The model was trained earlier, at {model.trained_at[:16]} UTC, and not retrained."
    elif study.held_out:
        yield f"It was trained on {training_cohorts}, holding out patients with {study.held_out}."
    elif _is_supervised(model):
        target = next(target for target in model.targets if target.members)
        repeats = f", repeated {target.repeat_count} times" if target.repeat_count > 1 else ""
        if isinstance(study.folds, str):
            fold_assignment = f"as given in {study.folds}"
        else:
            fold_assignment = f"split by {study.split}"
        yield (
            f"It was assessed in {training_cohorts} by {target.fold_count}-fold cross-validation, "
            f"{fold_assignment}{repeats}."
        )
    if names := [name for name in study.cohorts if name not in study.train or name in study.apply]:
        yield (
            "A final model, fitted to all training patients, scored "
            f"{', '.join(map(display.get_name, names))}."
        )


def _describe_statistics(model: StoredModel) -> Iterator[str]:
    kinds = {target.kind for target in model.targets}
    if "classes" in kinds:
        yield (
            "Tuning, calibration (temperature scaling), Youden thresholds and class-conditional "
            "conformal prediction sets used inner splits of each training set. Unless the method "
            "or the study has its own rule, two classes were called by the Youden threshold, and "
            "more by the highest probability."
        )
    yield (
        "The AUC, C-index and correlation compare patients within folds, where the folds are large "
        "enough, and have 95% intervals from inverting the two-sided test against chance. Out of "
        "fold, its variance was multiplied by a factor from 2 at chance towards 1 for a strong "
        "signal, since each patient also trained the other folds' models. P-values were adjusted "
        "across targets by the Benjamini-Hochberg procedure."
    )
    if "classes" in kinds:
        yield (
            "Proportions have Clopper-Pearson intervals. Kappa, and the AUC of a test or applied "
            f"set with at least {MIN_CLASS_SIZE_FOR_BOOTSTRAP} patients in each class, have "
            f"percentile intervals from {BOOTSTRAP_RESAMPLES:,} resamples of patients."
        )
    if "number" in kinds:
        yield (
            f"Errors and R² have percentile intervals from {BOOTSTRAP_RESAMPLES:,} resamples of "
            "patients."
        )


def _describe_software(model: StoredModel, seed: int) -> str:
    libraries = ", ".join(
        f"{title} {version(package)}" for package, title in _LIBRARY_TITLES.items()
    )
    return (
        f"The analysis used MolPath {version('molpath-platform')} (model {model.version}, seed "
        f"{seed}) with {libraries}."
    )


def _is_supervised(model: StoredModel) -> bool:
    return {target.kind for target in model.targets} != {"none"}
