"""Patients who trained a study's base model or gate, and so cannot validate it."""

import json
import shutil
from dataclasses import replace

import pytest

from molpath_platform.config.studies import Study
from molpath_platform.errors import StudyError
from molpath_platform.studies.examples import Example, PriorTraining
from molpath_platform.studies.splits import build_split_plan
from molpath_platform_tests.methods.helpers import SMALL_CNN_OPTIONS
from molpath_platform_tests.studies.helpers import build_patient

# Patients 00 to 09 are at site H0, 10 to 19 at H1, and so on.
EXAMPLES = [
    Example(build_patient(f"{index:02}"), "c", "ab"[index % 2], site=f"H{index // 10}")
    for index in range(60)
]
PRIOR_IDENTITIES = frozenset({"patient:00", "slide:digest-11"})


def build_plan(prior_training, examples=EXAMPLES, **settings):
    return build_split_plan(examples, "classes", Study(train="c", **settings), 0, prior_training)


def list_unvalidated(plan):
    return [index for index, role in enumerate(plan.stored_roles) if role == "train"]


def assert_no_site_trains_its_own_fold(plan):
    for fold in plan.model_keys[:-1]:
        training_ids = {patient.id for patient in plan.build_training_data(fold).patients}
        sites = [
            {example.site for example in EXAMPLES if (example.patient.id in training_ids) == side}
            for side in (True, False)
        ]
        assert sites[0].isdisjoint(sites[1])


def test_prior_patients_train_every_fold_by_patient():
    plan = build_plan(PriorTraining("gate g", gate_identities=PRIOR_IDENTITIES), repeats=2)
    assert list_unvalidated(plan) == [0, 11]
    assert plan.select_repeat(1).roles[0] == plan.roles[11] == "train"
    assert "2 of 60 patients cannot validate" in plan.warnings[0]


def test_sites_of_a_base_model_are_never_held_out():
    prior_training = PriorTraining("study s", PRIOR_IDENTITIES, frozenset({"h2"}))
    plan = build_plan(prior_training, split="site", folds=3)
    assert list_unvalidated(plan) == list(range(30))
    assert_no_site_trains_its_own_fold(plan)
    with pytest.raises(StudyError, match=r"there are 3.*or their sites trained study s"):
        build_plan(prior_training, split="site", folds=4)


def test_gate_patients_stay_with_their_site():
    plan = build_plan(PriorTraining("gate g", gate_identities=PRIOR_IDENTITIES), split="site")
    assert list_unvalidated(plan) == [0, 11]
    assert_no_site_trains_its_own_fold(plan)


def test_prior_patient_of_a_test_set_neither_trains_nor_validates():
    examples = [replace(example, held_out=example.site == "H0") for example in EXAMPLES]
    plan = build_plan(PriorTraining("study s", PRIOR_IDENTITIES), examples, held_out="site = 'H0'")
    assert min(patient.id for patient in plan.build_training_data("final").patients) == "10"
    assert list_unvalidated(plan) == [0, *range(10, 60)]


@pytest.mark.parametrize("split", ["patient", "site"])
def test_study_is_refused_if_every_patient_trained_its_gate(split):
    identities = frozenset(example.identities[0] for example in EXAMPLES)
    with pytest.raises(StudyError, match=r"No patient is left for validation.*trained gate g"):
        build_plan(PriorTraining("gate g", gate_identities=identities), split=split)


@pytest.mark.slow
def test_patient_or_slide_that_trained_a_gate_is_seen(slide_project):
    project = slide_project
    project.config["survival"] = {}
    project.add_cohort("outlined", 6, "slides", first_seed=200)
    project.add_patient("outlined", "0004", 300)
    shutil.copy(project.root / "new" / "0100.svs", project.root / "outlined" / "alias.svs")
    project.tables["outlined"]["alias"] = project.tables["new"]["0100"] | {"patient_id": "alias"}
    polygon = {"type": "Polygon", "coordinates": [[[0, 0], [224, 0], [224, 336], [0, 336]]]}
    annotation = json.dumps({"geometry": polygon, "properties": {"name": "Tumor"}})
    (project.root / "regions").mkdir()
    for patient_id in project.tables["outlined"]:
        (project.root / "regions" / f"{patient_id}.json").write_text(annotation)
    project.config["cohorts"]["outlined"]["annotations"] = "regions"
    gate = {"kind": "tumour", "train": "outlined", "size_px": 112, "folds": 2, "threshold": 0.01}
    project.config["gates"] = {"tumour": gate | {"options": SMALL_CNN_OPTIONS | {"epochs": 1}}}
    project.config["studies"]["kind"]["gates"] = ["tumour"]
    project.run_successfully()
    assert project.query_rows(
        "SELECT patient_id FROM patient_predictions WHERE split = 'seen' ORDER BY 1"
    ) == [("0004",), ("0100",)]
