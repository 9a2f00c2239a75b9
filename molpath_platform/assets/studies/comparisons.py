"""The `comparisons` step: pairwise tests between the ROC curves of the same target and class."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations
from typing import TYPE_CHECKING

import polars as pl

from molpath_platform.assets.plan import format_study_key
from molpath_platform.assets.studies.held_out import scan_held_out
from molpath_platform.cohorts.values import get_class_key, normalize_key
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import Asset, Step, StepOutput, depend_on_whole, format_step_id
from molpath_platform.files import compute_digest
from molpath_platform.warehouse.schema import Row
from molpath_platform.warehouse.tables import TABLES

if TYPE_CHECKING:
    from molpath_platform.studies.comparisons import ClassScores

_ASSET = Asset(
    "comparisons",
    TABLES["comparisons"].description,
    "results",
    ("comparisons",),
    code_version="3",
    kinds=("scipy",),
)
_CLASS_KEY = ("target", "variant", "class")
_PATIENT_KEY = ("target", "variant", "patient_id")
_RESULTS_TABLE = "_results"
_RESULTS_SCHEMA = {"key": pl.String, "rows": pl.String}


@dataclass(frozen=True)
class _Side:
    """The one-vs-rest scores of one target, from one study variant on one cohort."""

    study: str
    cohort: str
    variant: str | None
    target: str
    scores: dict[str, ClassScores] = field(default_factory=dict)
    """By class key, as are the next two."""
    class_names: dict[str, str] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)


class _ResultCache:
    """Reuse the results of the step's last run, since a changed cohort affects few pairs."""

    def __init__(self, context: StepContext) -> None:
        previous_table = context.read_previous_table(_RESULTS_TABLE)
        self._previous_results = {} if previous_table is None else dict(previous_table.iter_rows())
        self._seed = context.project.config.seed
        self._results: dict[str, str] = {}

    def get_rows(self, inputs: object, compare: Callable[[], Iterable[Row]]) -> list[Row]:
        """Return the rows that `compare` computes from `inputs`."""
        key = compute_digest(_ASSET.code_version, self._seed, inputs)
        if key not in self._results:
            self._results[key] = self._previous_results.get(key) or json.dumps(list(compare()))
        return json.loads(self._results[key])

    def build_table(self) -> pl.DataFrame:
        """Return the results that were used, for the next run."""
        return pl.DataFrame(list(self._results.items()), _RESULTS_SCHEMA, orient="row")


def build_comparison_steps(project: Project) -> Iterator[Step]:
    """Yield the `comparisons` step if `project` has a study. All of its parents are optional."""
    parent_ids = [
        format_step_id(format_study_key(study_name, "predictions"), cohort_name)
        for study_name, study in project.config.studies.items()
        for cohort_name in study.cohorts
    ]
    if parent_ids:
        yield Step(
            _ASSET,
            None,
            _materialize_comparisons,
            depend_on_whole(*parent_ids),
            {"seed": project.config.seed},
            optional=frozenset(parent_ids),
        )


def _materialize_comparisons(context: StepContext) -> StepOutput:
    from molpath_platform.stats.association import adjust_p_values
    from molpath_platform.studies.comparisons import swap_comparison_sides

    cache = _ResultCache(context)
    # The false discovery rate is controlled within each target and test, and apart for macro AUCs.
    families: dict[tuple[str, str, bool], list[Row]] = defaultdict(list)
    for target_key, sides in _load_sides(context).items():
        for first, second in combinations(sides, 2):
            for row in _compare_sides(first, second, cache, context.project.config.seed):
                families[target_key, row["test"], row["class"] is None].append(row)
    rows = []
    for family in families.values():
        q_values = adjust_p_values([row.get("p") for row in family])
        for row, q_value in zip(family, q_values, strict=True):
            adjusted_row = row | {"q": q_value}
            rows += [adjusted_row, swap_comparison_sides(adjusted_row)]
    facets = {
        study_name: compute_digest([row for row in rows if row["study_a"] == study_name])
        for study_name in context.project.config.studies
    }
    return StepOutput({"comparisons": rows, _RESULTS_TABLE: cache.build_table()}, facets=facets)


def _compare_sides(first: _Side, second: _Side, cache: _ResultCache, seed: int) -> Iterator[Row]:
    """Yield the tests of each class that `first` and `second` share, and of their macro AUC."""
    from molpath_platform.studies.comparisons import compare_curves
    from molpath_platform.studies.macro_comparisons import can_compare_macro, compare_macro_aucs

    id_columns = {
        "target": first.target,
        "class": None,
        "study_a": first.study,
        "cohort_a": first.cohort,
        "variant_a": first.variant,
        "study_b": second.study,
        "cohort_b": second.cohort,
        "variant_b": second.variant,
    }
    for key, class_name in first.class_names.items():
        if key in second.scores:
            compare = partial(compare_curves, first.scores[key], second.scores[key], seed)
            for row in cache.get_rows((first.digests[key], second.digests[key]), compare):
                yield id_columns | {"class": class_name} | row
    if can_compare_macro(first.scores, second.scores):
        (row,) = cache.get_rows(
            (first.digests, second.digests),
            lambda: [compare_macro_aucs(first.scores, second.scores)],
        )
        yield id_columns | row


def _load_sides(context: StepContext) -> dict[str, list[_Side]]:
    """Load the scores of every available parent, grouped by normalised target."""
    sides_by_target = defaultdict(list)
    for study_name, study in context.project.config.studies.items():
        predictions_key = format_study_key(study_name, "predictions")
        for cohort_name in study.cohorts:
            if context.records[format_step_id(predictions_key, cohort_name)] is not None:
                for side in _build_sides(context, study_name, cohort_name):
                    sides_by_target[normalize_key(str(side.target))].append(side)
    return sides_by_target


def _build_sides(context: StepContext, study_name: str, cohort_name: str) -> Iterable[_Side]:
    from molpath_platform.studies.comparisons import ClassScores

    sides: dict[tuple[str, str | None], _Side] = {}
    scores = _read_labelled_scores(context, study_name, cohort_name)
    for (target, variant, class_name), rows in scores.group_by(_CLASS_KEY, maintain_order=True):
        patients = rows.select(
            "repeat",
            "fold",
            "score",
            "threshold",
            person=pl.col("patient_id").str.to_lowercase(),
            is_case=pl.col("label") == class_name,
        )
        side = sides.setdefault((target, variant), _Side(study_name, cohort_name, variant, target))
        key = get_class_key(str(class_name))
        side.scores[key] = ClassScores(patients)
        side.class_names[key] = class_name
        side.digests[key] = compute_digest(patients.rows())
    return sides.values()


def _read_labelled_scores(context: StepContext, study_name: str, cohort_name: str) -> pl.DataFrame:
    """Return a row for each target, variant, class, labelled patient and repeat of one cohort."""
    scan_table = partial(scan_held_out, context, study_name, cohort_name)
    patients = scan_table("patient_predictions").drop_nulls("label")
    if cohort_name not in context.project.config.studies[study_name].train:
        patients = patients.filter(split="applied")
    first_repeat = (
        scan_table("patient_scores")
        .with_columns(repeat=0, class_index=pl.int_range(pl.len()).over(_PATIENT_KEY))
        .join(
            patients.select(*_PATIENT_KEY, "fold", "label"),
            on=_PATIENT_KEY,
            nulls_equal=True,
            maintain_order="left",
        )
    )
    parent_id = format_step_id(format_study_key(study_name, "predictions"), cohort_name)
    # A study that has not been run since an upgrade still has the tables of the earlier release.
    if "repeat_predictions" not in context.get_record(parent_id).tables:
        return first_repeat.collect()
    repeats = scan_table("repeat_predictions").filter(pl.col("repeat") > 0)
    further_repeats = (
        first_repeat.drop("repeat", "fold")
        .join(
            repeats.select(*_PATIENT_KEY, "repeat", "fold", "scores", "thresholds"),
            on=_PATIENT_KEY,
            nulls_equal=True,
            maintain_order="left_right",
        )
        .with_columns(
            score=pl.col("scores").list.get("class_index"),
            threshold=pl.col("thresholds").list.get("class_index"),
        )
    )
    return pl.concat([first_repeat, further_repeats], how="diagonal_relaxed").collect()
