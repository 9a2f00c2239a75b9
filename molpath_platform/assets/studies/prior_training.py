"""Find the patients who trained the networks that a study uses: `init_from`, and its gates."""

from molpath_platform.assets.cohorts.labels import format_baseline_facet
from molpath_platform.assets.plan import FEATURES, LABELS, format_gate_key, format_study_key
from molpath_platform.cohorts.values import normalize_key
from molpath_platform.config.checks import list_base_studies
from molpath_platform.config.schema import Config
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.steps import depend_on_whole, format_step_id
from molpath_platform.methods.registry import resolve_study_tiles
from molpath_platform.studies.examples import PATIENT_KEY_PREFIX, SLIDE_KEY_PREFIX, PriorTraining
from molpath_platform.studies.model_store import StoredModel
from molpath_platform.studies.roles import TEST


def get_prior_training_parents(
    config: Config, study_name: str, input_key: str
) -> dict[str, tuple[str, ...]]:
    """Return the parents that `load_prior_training` reads for a study with input `input_key`."""
    study = config.studies[study_name]
    parents: dict[str, tuple[str, ...]] = {}
    # No gate filters feature files, and a study without a target validates on no patient.
    if study.target and input_key != FEATURES:
        gate_names = resolve_study_tiles(config, study).gates
        parents |= depend_on_whole(*(format_gate_key(name, "model") for name in gate_names))
    if study.init_from:
        parents |= depend_on_whole(format_study_key(study.init_from, "model"))
    for base_name, labels_id in _list_site_sources(config, study_name):
        facets = (base_name, format_baseline_facet(base_name))
        parents[labels_id] = parents.get(labels_id, ()) + facets
    return parents


def load_prior_training(
    context: StepContext, study_name: str, base_model: StoredModel | None
) -> PriorTraining:
    """Load the patients who trained the gates of study `study_name`, or its `base_model`."""
    config = context.project.config
    study = config.studies[study_name]
    base_identities = set[str]()
    sources = []
    if base_model:
        sources.append(f"study {study.init_from}")
        for roles in base_model.read_roles():
            base_identities.update(identity for identity, role in roles.items() if role != TEST)
    base_sites = set[str]()
    for base_name, labels_id in _list_site_sources(config, study_name):
        labels = context.read_table(labels_id, "labels", study=base_name).drop_nulls("site")
        base_sites.update(
            normalize_key(site)
            for patient_id, site in labels.select("patient_id", "site").iter_rows()
            if PATIENT_KEY_PREFIX + normalize_key(patient_id) in base_identities
        )
    gate_identities = set[str]()
    for gate_name in config.gates:
        gate_key = format_gate_key(gate_name, "model")
        if gate_key not in context.step.parents:
            continue
        sources.append(f"gate {gate_name}")
        gate_data = context.get_data(gate_key)
        gate_identities.update(PATIENT_KEY_PREFIX + key for key in gate_data.get("patients", ()))
        gate_identities.update(SLIDE_KEY_PREFIX + key for key in gate_data.get("slides", ()))
    return PriorTraining(
        " or ".join(sources),
        frozenset(base_identities),
        frozenset(base_sites),
        frozenset(gate_identities),
    )


def _list_site_sources(config: Config, study_name: str) -> list[tuple[str, str]]:
    """Return the study and `labels` step of each base cohort, if the folds are by site."""
    if config.studies[study_name].split != "site":
        return []
    return [
        (base_name, format_step_id(LABELS, cohort_name))
        for base_name in list_base_studies(config, study_name)[1:]
        for cohort_name in config.studies[base_name].train
    ]
