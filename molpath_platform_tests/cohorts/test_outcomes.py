"""Parsing of time-to-event outcomes."""

import pytest

from molpath_platform.cohorts.filters import evaluate_condition
from molpath_platform.cohorts.outcomes import read_outcome
from molpath_platform.config.outcomes import Outcome
from molpath_platform.errors import InputError
from molpath_platform_tests.cohorts.helpers import CSV_NAME, parse_patients, read_patients
from molpath_platform_tests.helpers.data import require_data_file

DEFAULT_SETTINGS = {"time": "t", "event": "e"}
DATE_SETTINGS = {"time": {"start": "s", "end": "t"}}


@pytest.mark.parametrize(
    ("content", "settings", "expected_times", "expected_events"),
    [
        ("id,t,e\na,5,Dead\nb,7,alive\n", DEFAULT_SETTINGS, [5, 7], [True, False]),
        ("id,t,e\na,5,1:DECEASED\nb,7,0:LIVING\n", DEFAULT_SETTINGS, [5, 7], [True, False]),
        (
            "id,t,e\na,5,Recurred/Progressed\nb,7,DiseaseFree\nc,2,Progression-free\n",
            DEFAULT_SETTINGS,
            [5, 7, 2],
            [True, False, False],
        ),
        (
            "id,t,e\na,5,1\nb,7,0\nc,,0\n",
            DEFAULT_SETTINGS,
            [5, 7, None],
            [True, False, None],
        ),
        ("id,t,e\na,5,YES\nb,-1,no\n", DEFAULT_SETTINGS, [5, None], [True, None]),
        ("id,t,cens\na,5,1.0\nb,7,0\n", {"time": "t", "censored": "cens"}, [5, 7], [False, True]),
        (
            "id,d,f,e\na,5,2,1\nb,'--,7,0\n",
            {"time": ["d", "f"], "event": "e"},
            [5, 7],
            [True, False],
        ),
        (
            "id,s,d,f,e\na,01/02/2020,13/02/2020,,1\nb,2020-01-01,,3 Jan 2020,0\n",
            {"time": {"start": "s", "end": ["d", "f"]}, "event": "e"},
            [12, 2],
            [True, False],
        ),
    ],
)
def test_times_and_events_are_parsed(tmp_path, content, settings, expected_times, expected_events):
    outcome = read_outcome(parse_patients(tmp_path, content), Outcome(**settings))
    assert outcome["time"].to_list() == expected_times
    assert outcome["event"].to_list() == expected_events


@pytest.mark.parametrize(
    ("content", "overrides", "message"),
    [
        ("id,t,e\na,5,1\nb,7,2\n", {}, "coded 1/2"),
        ("id,t,censorship\na,5,1\nb,7,0\n", {"event": "censorship"}, "censoring flag"),
        ("id,t,e\na,5,1\na,6,1\n", {}, "patient a has conflicting values of t"),
        ("id,t,e\na,1,350\nb,0,41\n", {}, "swapped"),
        ("id,t,e\na,5,1\nb,,0\nc,,0\nd,4,0\n", {}, "2 of the 3 patients without an.*follow_up.tsv"),
        ("id,t,e\na,,1\nb,,1\nc,3,0\n", {}, "2 of the 2 patients with an event"),
        ("id,t,e\na,five,1\n", {}, "patient a has 'five'"),
        ('id,t,e\na,"1,234",1\nb,12,0\n', {}, "decimal or thousands"),
        ("id;t;e\na;1.234;1\nb;12;0\n", {}, "decimal or thousands"),
        ("id,s,t,e\na,01/02/2020,03/04/2020,1\n", DATE_SETTINGS, "date_order"),
        ("id,s,t,e\na,2020,2021,1\n", DATE_SETTINGS, "not a full date"),
    ],
)
def test_invalid_outcome_raises_error_with_file_name(tmp_path, content, overrides, message):
    patients = parse_patients(tmp_path, content)
    with pytest.raises(InputError, match=message) as error_info:
        read_outcome(patients, Outcome(**DEFAULT_SETTINGS | overrides))
    assert CSV_NAME in str(error_info.value)


def test_tcga_cdr_breast_outcomes_and_missing_markers():
    all_patients = read_patients(
        require_data_file("tables/tcga-cdr/TCGA-CDR-SupplementalTableS1.xlsx")
    )
    is_breast = evaluate_condition("type = 'BRCA'", "where", all_patients)
    patients = all_patients.select_subset(all_patients.frame.filter(is_breast)["patient_id"])
    outcome = read_outcome(patients, Outcome(time="OS.time", event="OS"))
    assert len(outcome) == 1097
    assert outcome["event"].sum() == 151
    assert (outcome["time"] == 0).sum() == 13
    assert outcome["time"].null_count() == 1
    # Markers such as `[Not Available]` are read as null.
    stages = patients.get_column("ajcc_pathologic_tumor_stage").drop_nulls()
    assert not any("[" in stage for stage in stages)


def test_cbioportal_status_is_parsed():
    patients = read_patients(
        require_data_file(
            "tables/cbioportal/brca_tcga_pan_can_atlas_2018/data_clinical_patient.txt"
        )
    )
    outcome = read_outcome(patients, Outcome(time="DSS_MONTHS", event="DSS_STATUS"))
    assert outcome["event"].sum() > 50


@pytest.mark.parametrize(
    "relative_path",
    ["brca-2019/clinical.tsv.gz", "brca-139-cases/clinical.tsv", "lihc-2025/clinical.tsv.gz"],
)
def test_gdc_table_has_time_for_most_patients(relative_path):
    patients = read_patients(require_data_file(f"tables/gdc-clinical/{relative_path}"))
    outcome = read_outcome(
        patients, Outcome(time=["days_to_death", "days_to_last_follow_up"], event="vital_status")
    )
    assert outcome["time"].count() > 0.95 * len(outcome)


def test_negative_times_in_xena_table_are_excluded():
    patients = read_patients(require_data_file("tables/xena/TCGA-BRCA.survival.tsv.gz"))
    outcome = read_outcome(patients, Outcome(time="_OS", event="_OS_IND"))
    assert (outcome["left_out"] == "negative time").sum() == 2
