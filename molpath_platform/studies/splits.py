"""Assign patients to training, cross-validation and test splits."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from molpath_platform.cohorts.values import find_canonical_spellings, get_class_key, normalize_key
from molpath_platform.config.studies import Study, TargetKind
from molpath_platform.errors import StudyError, format_list
from molpath_platform.files import compute_digest
from molpath_platform.methods.base import Target, TrainingData
from molpath_platform.studies.examples import Example, PriorTraining
from molpath_platform.studies.fold_assignment import (
    draw_folds,
    find_group_keys,
    read_predefined_folds,
)
from molpath_platform.studies.roles import DISCOVERY, FINAL, TEST, TRAIN, format_fold_role

_INNER_FOLD_COUNT = 5
_MIN_SITES_FOR_INNER_FOLDS = 3
_MIN_PATIENTS = 10
_MAX_CLASSES = 50
_MAX_REPEAT_SEED = 2**30
_NO_PRIOR_TRAINING = PriorTraining()


@dataclass(frozen=True)
class SplitPlan:
    """The examples of one target, and the role of each in training and validation."""

    examples: list[Example]
    target: Target
    roles: list[str]
    """Each example's fold index as text, or `TRAIN`, `TEST` or `DISCOVERY`."""
    study: Study
    seed: int
    prior_indices: frozenset[int] = frozenset()
    """The examples that `PriorTraining` rules out as validation patients, whatever their role."""
    further_repeats: list[SplitPlan] = field(default_factory=list)
    """The plans of the same examples in the cross-validation repeats from 1 on."""
    warnings: list[str] = field(default_factory=list)

    @property
    def repeat_count(self) -> int:
        """Return the number of repeats, including this plan's own."""
        return 1 + len(self.further_repeats)

    @property
    def stored_roles(self) -> list[str]:
        """Return the roles that select each example's scoring models, in all repeats."""
        plans = [self, *self.further_repeats]
        roles = [
            format_fold_role(int(plan.roles[index]) for plan in plans) if role.isdigit() else role
            for index, role in enumerate(self.roles)
        ]
        return [TRAIN if index in self.prior_indices else role for index, role in enumerate(roles)]

    def select_repeat(self, repeat: int) -> SplitPlan:
        """Return the plan of the zero-based `repeat`."""
        return self.further_repeats[repeat - 1] if repeat else self

    @property
    def model_keys(self) -> list[str]:
        """Return the keys of the models to fit: the fold indices in order, then `FINAL`."""
        return [*sorted({role for role in self.roles if role.isdigit()}, key=int), FINAL]

    def build_training_data(self, model_key: str) -> TrainingData:
        """Select the training patients of one model, and draw their inner splits.

        Args:
            model_key: The index of the fold to leave out, or `FINAL`.

        Raises:
            StudyError: Only one class, or one group of linked patients, remains.
        """
        row_indices = np.flatnonzero([role not in (model_key, TEST) for role in self.roles])
        examples = [self.examples[index] for index in row_indices]
        target = self.target[row_indices]
        if target.kind == "classes" and len(set(target.values)) < 2:
            raise StudyError(f"Without fold {model_key}, only one class is left. Use other folds.")
        site_count = len({example.site for example in examples})
        by_site = self.study.split == "site" and site_count >= _MIN_SITES_FOR_INNER_FOLDS
        inner_folds = draw_folds(examples, target, _INNER_FOLD_COUNT, by_site, self.seed + 1)
        splits = [
            (np.flatnonzero(inner_folds != index), np.flatnonzero(inner_folds == index))
            for index in np.unique(inner_folds)
        ]
        if len(splits) < 2:
            raise StudyError("Too few distinct patients are left to train on. Use fewer folds.")
        return TrainingData([example.patient for example in examples], target, splits, self.seed)


def build_split_plan(
    examples: Sequence[Example],
    kind: TargetKind,
    study: Study,
    seed: int,
    prior_training: PriorTraining = _NO_PRIOR_TRAINING,
) -> SplitPlan:
    """Encode the target and assign each usable patient a role.

    Args:
        examples: The patients of the training cohorts.
        kind: The kind of target.
        study: The study's config, for `classes`, `folds`, `repeats`, `split` and `held_out`.
        seed: The random seed of the folds.
        prior_training: What trained the study's base model and gates.

    Raises:
        StudyError: The patients cannot support the requested validation.
    """
    included = [
        example for example in examples if example.is_labelled or example.held_out or kind == "none"
    ]
    included.sort(key=lambda example: normalize_key(example.patient.id))
    training_examples = [example for example in included if not example.held_out]
    target = _build_target(included, training_examples, kind, study)
    if study.split == "site":
        _check_sites(training_examples)
    prior_indices, fixed_indices = _find_prior_examples(included, study, prior_training)
    free_indices = np.setdiff1d(np.arange(len(included)), list(fixed_indices))
    free_examples = [included[index] for index in free_indices]
    warnings = []
    if prior_indices:
        warnings.append(
            f"{len(prior_indices)} of {len(included)} patients cannot validate this study, because "
            f"they{' or their sites' if study.split == 'site' else ''} trained "
            f"{prior_training.sources}. To validate on them, train that on other patients."
        )
    plans = []
    for repeat in range(1 if kind == "none" else study.repeats):
        repeat_seed = _derive_repeat_seed(seed, repeat)
        roles = [TRAIN] * len(included)
        try:
            free_roles = _assign_roles(free_examples, target[free_indices], study, repeat_seed)
        except StudyError as error:
            raise StudyError(" ".join([str(error), *warnings])) from None
        for index, role in zip(free_indices, free_roles, strict=True):
            roles[index] = role
        _check_no_leakage(included, roles)
        plans.append(SplitPlan(included, target, roles, study, repeat_seed, prior_indices))
    split_plan = replace(plans[0], further_repeats=plans[1:], warnings=warnings)
    if set(split_plan.stored_roles) == {TRAIN}:
        raise StudyError(" ".join(["No patient is left for validation.", *warnings]))
    return split_plan


def _find_prior_examples(
    examples: list[Example], study: Study, prior_training: PriorTraining
) -> tuple[frozenset[int], frozenset[int]]:
    """Return the indices of the examples that cannot validate, and of those that always train.

    The others among the former keep their side of a split by site or by `held_out`. Training on
    them would show the model a site, or another subgroup, that it is validated on.
    """
    if not prior_training.identities:
        return frozenset(), frozenset()

    def find_linked(keys: list[str], is_match: list[bool]) -> frozenset[int]:
        group_keys = np.array(find_group_keys(examples, keys))
        return frozenset(np.flatnonzero(np.isin(group_keys, group_keys[is_match])).tolist())

    prior_indices = find_linked(
        [normalize_key(example.patient.id) for example in examples],
        [not prior_training.identities.isdisjoint(example.identities) for example in examples],
    )
    if study.held_out or isinstance(study.folds, str):
        return prior_indices, frozenset()
    if study.split != "site":
        return prior_indices, prior_indices
    sites = [normalize_key(example.site or "") for example in examples]
    base_site_indices = find_linked(
        sites,
        [
            site in prior_training.base_sites
            or not prior_training.base_identities.isdisjoint(example.identities)
            for site, example in zip(sites, examples, strict=True)
        ],
    )
    return prior_indices | base_site_indices, base_site_indices


def _derive_repeat_seed(seed: int, repeat: int) -> int:
    """Return `seed` for repeat 0. Other repeats get a hash, so that no two seeds share a repeat."""
    return int(compute_digest(seed, repeat), 16) % _MAX_REPEAT_SEED if repeat else seed


def _check_sites(examples: list[Example]) -> None:
    if missing_ids := [example.patient.id for example in examples if example.site is None]:
        raise StudyError(
            f"`split: site` needs every patient's site, and {format_list(missing_ids, 3)} "
            "have none. "
            "Add a `site` column, or exclude them with `where`."
        )


def _check_no_leakage(examples: list[Example], roles: list[str]) -> None:
    """Raise StudyError if two patients share an identity key but have different roles."""
    first_owners: dict[str, tuple[str, str]] = {}
    for example, role in zip(examples, roles, strict=True):
        for identity in example.identities:
            owner_id, owner_role = first_owners.setdefault(identity, (example.patient.id, role))
            if owner_role != role:
                raise StudyError(
                    f"Patients {owner_id} and {example.patient.id} have the same slide, but are on "
                    "different sides of the split. Remove one."
                )


def _assign_roles(examples: list[Example], target: Target, study: Study, seed: int) -> list[str]:
    if target.kind == "none" or not examples:
        return [DISCOVERY] * len(examples)
    if study.held_out:
        roles = [TEST if example.held_out else TRAIN for example in examples]
        if TEST not in roles:
            raise StudyError(f"`held_out: {study.held_out}` matches no patient.")
        return roles
    if isinstance(study.folds, str):
        return read_predefined_folds(examples, study.folds)
    fold_indices = draw_folds(examples, target, study.folds, study.split == "site", seed)
    fold_count = len(set(fold_indices))
    if fold_count < study.folds:
        raise StudyError(
            f"{study.folds} folds need as many {study.split}s that share no slide, and there "
            f"are {fold_count}. Lower `folds`."
        )
    return [str(index) for index in fold_indices]


def _build_target(
    examples: list[Example], training_examples: list[Example], kind: TargetKind, study: Study
) -> Target:
    """Encode the outcomes of `examples`, if `training_examples` are enough to fit a model."""
    min_count = max(3, min(study.folds, 5)) if isinstance(study.folds, int) else 3
    events = np.array([bool(example.event) for example in examples])
    if kind == "classes":
        class_names = _select_classes(training_examples, study, min_count)
        indices = {key: index for index, key in enumerate(class_names)}
        labels = [indices.get(get_class_key(example.label or ""), -1) for example in examples]
        return Target(kind, np.array(labels, np.intp), events, tuple(class_names.values()))
    patient_count = len(training_examples)
    if patient_count < _MIN_PATIENTS:
        raise StudyError(f"Too few patients: {patient_count}, and {_MIN_PATIENTS} are needed.")
    event_count = sum(bool(example.event) for example in training_examples)
    if kind == "survival" and event_count < min_count:
        raise StudyError(f"Too few events: {event_count}, and {min_count} are needed.")
    outcomes = [example.label if kind == "number" else example.time for example in examples]
    values = np.array([np.nan if outcome is None else float(outcome) for outcome in outcomes])
    return Target(kind, values, events)


def _select_classes(examples: list[Example], study: Study, min_count: int) -> dict[str, str]:
    """Return the class names by normalised key, in key order. Each needs `min_count` examples."""
    spellings = find_canonical_spellings(study.classes or [example.label for example in examples])
    keys = sorted(spellings)
    if len(keys) > _MAX_CLASSES:
        raise StudyError(f"The target has {len(keys)} classes. List those to use in `classes`.")
    counts = Counter(get_class_key(example.label or "") for example in examples)
    if len(keys) < 2 or any(counts[key] < min_count for key in keys):
        class_sizes = format_list((f"{spellings[key]} has {counts[key]}" for key in keys), 12)
        raise StudyError(
            f"Too few patients in a class: two or more classes need {min_count} each, and "
            f"{class_sizes or 'no patient with a usable slide has a label'}. Add patients, merge "
            "classes with `recode`, or list the others in `classes`."
        )
    return {key: spellings[key] for key in keys}
