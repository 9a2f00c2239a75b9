"""The scores that a model's inner fits gave its own training patients, who were held out of them.

A combiner for an outer fold is fitted to these. The other outer folds' predictions would not do,
because their models were trained on this fold's labels.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from molpath_platform.methods.base import EncodedTiles, Method, TrainingData
from molpath_platform.stats.roc import FloatArray, IndexArray
from molpath_platform.studies.roles import TEST
from molpath_platform.studies.splits import SplitPlan

SCHEMA = pl.Schema(
    {
        "target": pl.String(),
        "model_key": pl.String(),
        "patient_id": pl.String(),
        "inner_fold": pl.Int32(),
        # Calibrated class probabilities, or one number or risk. NaN if no inner fit held them out.
        "outputs": pl.List(pl.Float64()),
    }
)


def find_inner_folds(training_data: TrainingData) -> IndexArray:
    """Return the index of the inner split that validates each patient of `training_data`."""
    inner_folds = np.zeros(len(training_data.patients), np.intp)
    for index, (_, validation_indices) in enumerate(training_data.splits):
        inner_folds[validation_indices] = index
    return inner_folds


def build_inner_frame(
    target_name: str | None, model_key: str, training_data: TrainingData, outputs: FloatArray
) -> pl.DataFrame:
    """Return the rows of `SCHEMA` for one fit.

    Args:
        target_name: The name of the target.
        model_key: The fit's key in `TargetModel.members`.
        training_data: The input of the fit.
        outputs: (patients, outputs) its calibrated inner held-out outputs.
    """
    frame = pl.DataFrame(
        {
            "patient_id": [patient.id for patient in training_data.patients],
            "inner_fold": find_inner_folds(training_data),
            "outputs": pl.Series(outputs).arr.to_list(),
        }
    )
    frame = frame.with_columns(target=pl.lit(target_name), model_key=pl.lit(model_key))
    return frame.select(SCHEMA.names()).cast(SCHEMA)


def predict_inner_folds(
    method: Method, options: Any, split_plan: SplitPlan, fold_key: str, training_data: TrainingData
) -> FloatArray:
    """Compute `FitResult.held_out` for a method that returns none, with one fit per inner split.

    Args:
        method: The method to fit.
        options: An instance of `method.Options`.
        split_plan: The plan of one repeat.
        fold_key: The key of the outer model in `split_plan`.
        training_data: The input of that model's fit.
    """
    examples = [
        example
        for example, role in zip(split_plan.examples, split_plan.roles, strict=True)
        if role not in (fold_key, TEST)
    ]
    roles = [str(fold) for fold in find_inner_folds(training_data)]
    inner_plan = SplitPlan(examples, training_data.target, roles, split_plan.study, split_plan.seed)
    outputs = np.zeros((len(examples), training_data.target.n_outputs))
    for fold, (_, validation_indices) in enumerate(training_data.splits):
        inner_data = inner_plan.build_training_data(str(fold))
        inner_data = replace(
            training_data,
            patients=inner_data.patients,
            target=inner_data.target,
            splits=inner_data.splits,
            get_checkpoint_path=None,
        )
        arrays = method.fit(inner_data, options).arrays
        for index in validation_indices:
            patient = training_data.patients[index]
            tiles = [
                _join_batches(
                    [
                        EncodedTiles(method.encode(arrays, batch), batch.xy)
                        for batch in bag.iter_batches()
                    ]
                )
                for bag in patient.slides
            ]
            outputs[index] = method.predict(arrays, patient, tiles, options).patient
    return outputs


def _join_batches(batches: Sequence[EncodedTiles]) -> EncodedTiles:
    coordinates = [batch.xy for batch in batches if batch.xy is not None]
    values = np.concatenate([batch.values for batch in batches])
    return EncodedTiles(values, np.vstack(coordinates) if coordinates else None)
