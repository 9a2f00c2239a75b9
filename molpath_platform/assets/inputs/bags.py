"""Load the stored input of a study, as patients with a bag for each slide."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from molpath_platform.assets.input_specs import FeatureFileSpec
from molpath_platform.assets.inputs.signature import InputSignature
from molpath_platform.assets.plan import LABELS, AssetPlan
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.steps import format_step_id
from molpath_platform.methods.base import Bag, Patient


def check_contract(
    expected: Mapping[str, Any], actual: Mapping[str, Any], message_prefix: str
) -> None:
    """Call `InputSignature.require_match` on the stored signatures `expected` and `actual`."""
    InputSignature.from_json(expected).require_match(
        InputSignature.from_json(actual), message_prefix
    )


def read_input_table(context: StepContext, asset_key: str, cohort: str) -> pl.DataFrame:
    """Read the per-slide table of `asset_key`: `embeddings`, `tile_stores` or `slide_nuclei`."""
    input_step_id = format_step_id(asset_key, cohort)
    table_name = next(iter(context.get_record(input_step_id).tables))
    return context.read_table(input_step_id, table_name)


def load_bags(context: StepContext, study: str, cohort: str, asset_key: str) -> list[Patient]:
    """Load a study's patients in one cohort, each with a bag for every slide that the study uses.

    Args:
        context: The running step's context.
        study: The study's name.
        cohort: The cohort's name.
        asset_key: The key of the asset that holds the study's inputs.
    """
    cohort_config = context.project.config.cohorts[cohort]
    input_spec = AssetPlan(context.project).input_specs.get(asset_key, FeatureFileSpec())
    labels_step_id = format_step_id(LABELS, cohort)
    inputs = read_input_table(context, asset_key, cohort).filter(pl.col("reason").is_null())
    study_slides = context.read_table(labels_step_id, "study_slides", study=study).filter(
        pl.col("left_out").is_null()
    )
    frame = study_slides.join(inputs, on="slide_id").sort("patient_id", "slide_id")
    bags_by_patient: dict[str, list[Bag]] = {}
    for row, mean in zip(frame.drop("mean").iter_rows(named=True), frame["mean"], strict=True):
        bag = input_spec.build_bag(context.project.root, cohort_config, row, mean.to_numpy())
        bags_by_patient.setdefault(row["patient_id"], []).append(bag)
    return [Patient(patient_id, bags) for patient_id, bags in bags_by_patient.items()]
