"""Find the config keys that are valid, but do not apply to their cohort, study or analysis.

A key whose effect depends on the data, such as a `recode` value, is reported by the step that
reads the data.
"""

from collections.abc import Iterator

from pydantic import BaseModel

from molpath_platform.assets.input_specs import EmbeddingSpec, NucleusSpec
from molpath_platform.assets.plan import AssetPlan
from molpath_platform.config.analyses import Association, Grouping
from molpath_platform.config.cohorts import MOLECULAR_KEYS
from molpath_platform.config.outcomes import Dates, Outcome
from molpath_platform.config.schema import Config
from molpath_platform.config.studies import Number
from molpath_platform.config.tiles import Tiles
from molpath_platform.engine.steps import Asset, Step, StepOutput
from molpath_platform.methods.registry import METHODS, resolve_study_name
from molpath_platform.warehouse import unused_inputs
from molpath_platform.warehouse.unused_inputs import UnusedInputs, describe_unused_keys

_ENCODER_KEYS = ("encoder", "encoder_preset")
_ASSET = Asset(
    "unused_keys",
    "The keys of molpath.yaml that have no effect.",
    "cohorts",
    (unused_inputs.TABLE_NAME,),
)


def build_unused_key_steps(config: Config, asset_plan: AssetPlan) -> Iterator[Step]:
    """Yield the step that records the keys of `config` that have no effect, if there is one."""
    if entries := find_unused_keys(config, asset_plan):
        settings = {str(key): entry.reason for entry in entries for key in entry.items}
        output = StepOutput(unused=entries)
        yield Step(_ASSET, None, lambda context: output, settings=settings, is_quick=True)


def find_unused_keys(config: Config, asset_plan: AssetPlan) -> list[UnusedInputs]:
    """Return the keys that `config` sets and no step of `asset_plan` reads."""
    entries = list(_check_project(config, asset_plan))
    for name in config.cohorts:
        entries += _check_cohort(config, asset_plan, name)
    for name, study in config.studies.items():
        if not study.model:
            entries += _check_study(config, asset_plan, name)
    for section in ("survival", "associations"):
        for name, analysis in getattr(config, section).items():
            entries += _check_analysis(config, f"{section}.{name}.", analysis)
    return [entry for entry in entries if entry.items]


def _select_set_keys(section: BaseModel, prefix: str, reason: str, *keys: str) -> UnusedInputs:
    """Return the entry for those of `keys` that the config sets in `section`."""
    set_keys = (prefix + key for key in keys if key in section.model_fields_set)
    return describe_unused_keys(set_keys, reason)


def _list_nucleus_cohorts(asset_plan: AssetPlan) -> set[str]:
    specs = (spec for spec in asset_plan.input_specs.values() if isinstance(spec, NucleusSpec))
    return {name for spec in specs for name in spec.studies_by_cohort}


def _check_project(config: Config, asset_plan: AssetPlan) -> Iterator[UnusedInputs]:
    if not asset_plan.tiled_cohorts:
        has_annotations = any(cohort.annotations for cohort in config.cohorts.values())
        # `tiles.regions` also selects the tiles of feature files.
        keys = () if has_annotations and config.tiles.regions else ("tiles",)
        yield _select_set_keys(config, "", "No slides are tiled.", *keys, *_ENCODER_KEYS, "nuclei")
        return
    tilings = asset_plan.tilings.values()
    overridden_keys = [
        key
        for key, value in config.tiles
        if key != "gates" and all(getattr(tiles, key) != value for tiles in tilings)
    ]
    reason = "Every study, or its method, sets another value."
    yield _select_set_keys(config.tiles, "tiles.", reason, *overridden_keys)
    yield from _check_tiles(config, "tiles.", config.tiles, list(tilings), list(config.cohorts))
    if config.studies and not any(
        isinstance(spec, EmbeddingSpec) and not config.studies[name].encoder
        for name, spec in asset_plan.input_spec_by_study.items()
    ):
        reason = "Every study has its own encoder, or uses none."
        yield _select_set_keys(config, "", reason, *_ENCODER_KEYS)
    if not _list_nucleus_cohorts(asset_plan):
        reason = "No study needs nuclei, and `nuclei.cohorts` is empty."
        yield _select_set_keys(config, "", reason, "nuclei")


def _check_tiles(
    config: Config, prefix: str, tiles: Tiles, tilings: list[Tiles], cohort_names: list[str]
) -> Iterator[UnusedInputs]:
    """Check the section `tiles`, which is merged into the `tilings` of `cohort_names`."""
    if all(tiling.stain == "none" for tiling in tilings):
        yield _select_set_keys(tiles, prefix, "`stain` is `none`.", "stain_reference")
    if not any(config.cohorts[name].annotations for name in cohort_names):
        reason = "No cohort that it applies to has `annotations`, so all tissue is kept."
        yield _select_set_keys(tiles, prefix, reason, "regions")


def _check_cohort(config: Config, asset_plan: AssetPlan, name: str) -> Iterator[UnusedInputs]:
    cohort = config.cohorts[name]

    def select_keys(reason: str, *keys: str) -> UnusedInputs:
        return _select_set_keys(cohort, f"cohorts.{name}.", reason, *keys)

    if not cohort.input_directory:
        keys = ("annotations", *(() if cohort.labelled_tiles else ("mpp", "slide_table")))
        yield select_keys("The cohort has neither `slides` nor `features`.", *keys)
    if name not in _list_nucleus_cohorts(asset_plan):
        yield select_keys("No nuclei are measured in this cohort.", "nucleus_labels")
    if not any(name in gate.train for gate in config.gates.values()):
        yield select_keys("No gate is trained on this cohort.", "labelled_tiles")
    molecular_paths = filter(None, (getattr(cohort, key) for key in MOLECULAR_KEYS))
    if cohort.sample_sheet and all(path.is_file() for path in molecular_paths):
        yield select_keys("No molecular data is a directory of per-sample files.", "sample_sheet")
    if not cohort.clinical:
        reason = "The cohort has no `clinical` table."
        yield select_keys(reason, "recode", "group_stages")
        if not (cohort.slide_table and cohort.input_directory) and not cohort.labelled_tiles:
            yield select_keys(reason, "patient_column", "rename", "sheets")
    outcomes: list[Outcome] = [
        analysis for analysis in config.survival.values() if analysis.cohort == name
    ]
    cohort_studies = (study for study in config.studies.values() if name in study.cohorts)
    outcomes += (study.target for study in cohort_studies if isinstance(study.target, Outcome))
    if not outcomes:
        reason = "No study or survival analysis reads a time from this cohort."
        yield select_keys(reason, "time_unit", "date_order")
    elif not any(isinstance(outcome.time, Dates) for outcome in outcomes):
        yield select_keys("No time is computed from dates in this cohort.", "date_order")


def _check_study(config: Config, asset_plan: AssetPlan, name: str) -> Iterator[UnusedInputs]:
    study = config.studies[name]
    prefix = f"studies.{name}."
    method_defaults = METHODS[study.method].study_defaults

    def select_keys(reason: str, *keys: str) -> UnusedInputs:
        # A default of the method counts as set, although the config does not name it.
        user_keys = (key for key in keys if method_defaults.get(key) != getattr(study, key, None))
        return _select_set_keys(study, prefix, reason, *user_keys)

    input_spec = asset_plan.input_spec_by_study.get(name)
    if input_spec is None:
        has_annotations = any(config.cohorts[cohort].annotations for cohort in study.cohorts)
        keys = () if has_annotations and study.tiles.regions else ("tiles",)
        yield select_keys("The study reads precomputed features.", *keys, *_ENCODER_KEYS)
    else:
        tilings = [asset_plan.tilings[input_spec.tiling]]
        yield from _check_tiles(config, f"{prefix}tiles.", study.tiles, tilings, [*study.cohorts])
        if not isinstance(input_spec, EmbeddingSpec):
            yield select_keys(f"{study.method} does not use embeddings.", *_ENCODER_KEYS)
        if study.gates:
            yield _select_set_keys(study.tiles, f"{prefix}tiles.", "`gates` replaces it.", "gates")
    if not study.target:
        yield select_keys(
            "The study has no target.",
            "folds",
            "repeats",
            "baseline",
            "coverage",
            "covariates",
            "subgroups",
        )
    elif isinstance(study.target, Outcome | Number):
        yield select_keys("Only a target with classes has prediction sets.", "coverage")


def _check_analysis(config: Config, prefix: str, analysis: Grouping) -> Iterator[UnusedInputs]:
    if not any(resolve_study_name(config, name) for name in analysis.covariates):
        yield _select_set_keys(analysis, prefix, "The analysis refers to no study.", "target")
    if not isinstance(analysis, Association):
        return
    covariate_keys = {name.casefold() for name in analysis.covariates}
    unmatched_names = (name for name in analysis.reference if name.casefold() not in covariate_keys)
    yield describe_unused_keys(
        (f"{prefix}reference.{name}" for name in unmatched_names),
        "The analysis does not use this column.",
    )
    cohort = config.cohorts[analysis.cohort]
    if not cohort.counts and not cohort.expression:
        reason = "The cohort has neither `counts` nor `expression`."
        yield _select_set_keys(analysis, prefix, reason, "test", "fold_change", "fdr")
    elif not cohort.counts and analysis.test != "wilcoxon":
        reason = "The cohort has no `counts`, so the Wilcoxon test is used."
        yield _select_set_keys(analysis, prefix, reason, "test")
