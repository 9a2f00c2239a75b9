"""Load the labels and the cache entries with which a step scores one cohort of a study."""

from molpath_platform.assets.plan import LABELS
from molpath_platform.cohorts.targets import format_class_mismatch
from molpath_platform.cohorts.values import get_class_key
from molpath_platform.engine.cache import CacheEntry
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.steps import format_step_id
from molpath_platform.errors import format_list
from molpath_platform.studies.model_store import StoredModel
from molpath_platform.studies.variants import map_variant_label

_SCORE_CACHE_VERSION = "2"


def get_score_entry(context: StepContext, key: str) -> CacheEntry:
    """Return the cache entry `key` of one patient's scores, and record that the step uses it."""
    entry = context.project.get_cache_entry("scores", f"{key}v{_SCORE_CACHE_VERSION}")
    context.cache_entries.append(entry)
    return entry


def load_model_labels(
    context: StepContext, study_name: str, cohort_name: str, model: StoredModel
) -> tuple[list[dict[str, str | None]], list[str]]:
    """Return each target's labels by patient id, spelled as the model's classes, and warnings."""
    rows = context.read_table(format_step_id(LABELS, cohort_name), "labels", study=study_name)
    rows = rows.drop_nulls("label")
    labels_by_target = []
    warnings = []
    for target in model.targets:
        target_rows = rows.filter(target=target.name or "")
        raw_labels = dict(target_rows.select("patient_id", "label").iter_rows())
        # A one-versus-rest variant accepts only the classes of the main model.
        main_target = next(other for other in model.targets if other.name == target.name)
        classes = main_target.classes if target.variant.versus_rest else target.classes
        class_by_key = {get_class_key(class_name): class_name for class_name in classes}
        labels = {
            patient_id: class_by_key.get(get_class_key(label)) if classes else label
            for patient_id, label in raw_labels.items()
        }
        labels_by_target.append(
            {
                patient_id: map_variant_label(target.variant, label)
                for patient_id, label in labels.items()
            }
        )
        unknown_labels = {
            raw_labels[patient_id] for patient_id, label in labels.items() if label is None
        }
        if raw_labels and not any(labels.values()):
            warnings.append(
                format_class_mismatch(
                    main_target.classes, target.name, cohort_name, list(raw_labels.values())
                )
            )
        elif unknown_labels:
            warnings.append(
                f"{format_list(sorted(unknown_labels))} are not classes of the model, and count as "
                "unlabelled."
            )
    return labels_by_target, list(dict.fromkeys(warnings))
