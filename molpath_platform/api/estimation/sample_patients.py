"""Build a study's patients before their inputs exist, and cut them down to a sample."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from molpath_platform.engine.store import MaterializationRecord, Store
from molpath_platform.methods.base import Bag, Patient, TrainingData
from molpath_platform.slides.features import Features

_MEAN_NOISE_RATIO = 0.1


def borrow_inputs(
    store: Store, sample_record: MaterializationRecord, slide_ids: pl.Series
) -> MaterializationRecord:
    """Return a record of an input step in which each slide has the input of a sampled one.

    Args:
        store: The temporary store that receives the record's table.
        sample_record: The step's output for the sampled slides.
        slide_ids: All slides of the cohort.
    """
    name = next(iter(sample_record.tables))
    rows = store.scan_table(sample_record, name).filter(pl.col("reason").is_null()).collect()
    if rows.is_empty():
        return sample_record
    rows = rows[np.arange(len(slide_ids)) % len(rows)]
    # Equal inputs would count as duplicate slides, and would make a fit degenerate.
    means = np.array(rows["mean"].to_list())
    means += np.random.default_rng(0).normal(0, _MEAN_NOISE_RATIO * abs(means).mean(), means.shape)
    unique_names = rows.schema.keys() & {"slide_id", "content", "file_fingerprint"}
    rows = rows.with_columns(*map(slide_ids.alias, unique_names), mean=pl.Series(means))
    file, _ = store.put_table(name, rows)
    return replace(sample_record, tables={name: file})


def resize_embeddings(patient: Patient, tile_count: int) -> Patient:
    """Return `patient` with `tile_count` tiles in each bag, by repeating or dropping some."""
    bags = [
        replace(bag, n_tiles=tile_count, load_features=partial(_load_tiles, bag, tile_count))
        for bag in patient.slides
    ]
    return replace(patient, slides=bags)


def limit_pixels(patient: Patient, tile_count: int) -> Patient:
    """Return `patient` with one bag, which stores and streams `tile_count` tiles."""
    bag = patient.slides[0]
    limited_bag = replace(
        bag,
        n_tiles=tile_count,
        load_features=partial(_load_tiles, bag, tile_count),
        stream_features=partial(_stream_tiles, bag, tile_count),
    )
    return replace(patient, slides=[limited_bag])


def select_training_patients(training: TrainingData, patient_count: int) -> TrainingData:
    """Keep `patient_count` of the patients in `training`, evenly over classes and inner splits."""
    strata = np.zeros((len(training.patients), 3), int)
    for split_index, (_, validation_indices) in enumerate(training.splits):
        strata[validation_indices, 0] = split_index
    strata[:, 1] = training.target.events
    if training.target.classes:
        strata[:, 2] = training.target.values
    stratum_indices = pl.Series("stratum", np.unique(strata, axis=0, return_inverse=True)[1])
    ranks = stratum_indices.to_frame().select(pl.int_range(pl.len()).over("stratum")).to_series()
    indices = np.sort(np.argsort(ranks.to_numpy(), kind="stable")[:patient_count])
    splits = [
        (np.flatnonzero(np.isin(indices, fitted)), np.flatnonzero(np.isin(indices, held_out)))
        for fitted, held_out in training.splits
    ]
    patients = [training.patients[index] for index in indices]
    return replace(training, patients=patients, target=training.target[indices], splits=splits)


def count_slides(patients: Sequence[Patient]) -> int:
    """Return the number of slides of `patients`."""
    return sum(len(patient.slides) for patient in patients)


def _load_tiles(bag: Bag, tile_count: int) -> Features:
    return _select_tiles(bag.load_features(), tile_count)


def _stream_tiles(bag: Bag, tile_count: int) -> Iterator[Features]:
    while True:
        for batch in bag.iter_batches():
            if len(batch.values) >= tile_count:
                yield _select_tiles(batch, tile_count)
                return
            yield batch
            tile_count -= len(batch.values)


def _select_tiles(features: Features, tile_count: int) -> Features:
    indices = np.arange(tile_count) % len(features.values)
    columns = {
        name: values[indices]
        for name in ("xy", "region", "cellularity")
        if (values := getattr(features, name)) is not None
    }
    if isinstance(features.values, np.ndarray):
        return replace(features, values=features.values[indices], **columns)
    pixels = np.stack([features.values[index] for index in indices])
    return replace(features, values=pixels, **columns)
