"""Throughput of nucleus segmentation and the analyses based on it, per CPU second on one thread."""

import os
import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import torch
from lifelines import CoxPHFitter
from scipy import ndimage
from skimage import color, feature, filters, measure, segmentation
from sklearn.decomposition import sparse_encode
from threadpoolctl import threadpool_limits

from benchmarks.common import (
    BenchmarkContext,
    TableRow,
    TableRows,
    measure_min_time,
    simulate_tissue,
)
from molpath_platform import measure_nuclei, segment_nuclei
from molpath_platform.methods.morphometric_subtypes.profiles import extract_morphometry
from molpath_platform.methods.morphometric_subtypes.sparse_codes import (
    fit_sparse_coder,
    predict_sparse_codes,
)
from molpath_platform.nuclei.annotated_images import read_examples
from molpath_platform.nuclei.cooccurrence import compute_region_features, reduce_measurements
from molpath_platform.nuclei.scores import score_labels
from molpath_platform.stats.screens import run_cox_screen

_DATA_DIRECTORY = Path(os.environ.get("MOLPATH_TEST_DATA", "../shared/data"))
_MONUSEG_DIRECTORY = _DATA_DIRECTORY / "nuclei" / "monuseg-test"
_ENCODED_NUCLEUS_COUNT = 2000
_REGION_PROPERTIES = (
    "area",
    "centroid",
    "axis_major_length",
    "axis_minor_length",
    "eccentricity",
    "orientation",
    "extent",
    "perimeter",
    "euler_number",
    "solidity",
    "feret_diameter_max",
    "intensity_mean",
    "intensity_std",
)
_TEXTURE_PROPERTIES = ("contrast", "homogeneity", "ASM", "correlation", "variance", "entropy")


def run_benchmark(context: BenchmarkContext) -> TableRows:
    """Yield the result table, on MoNuSeg if it is available and otherwise on simulated images."""
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        yield ["Step", "Reference", "MolPath rate", "Reference rate", "Ratio", "Target"]
        yield from _benchmark_steps()


def _benchmark_steps() -> TableRows:
    if _MONUSEG_DIRECTORY.is_dir():
        examples = read_examples(
            _MONUSEG_DIRECTORY / "images", _MONUSEG_DIRECTORY / "instances", 0.25
        ).values()
        images = [example.rgb for example in examples]
        true_labels = [example.labels for example in examples]
    else:
        images = [simulate_tissue(0.25, 1000, seed) for seed in range(6)]
        true_labels = []
    label_images = [segment_nuclei(rgb) for rgb in images]
    segmented_images = list(zip(images, label_images, strict=True))
    feature_tables = [measure_nuclei(*pair).drop("label").to_numpy() for pair in segmented_images]
    nucleus_count = sum(map(len, feature_tables))

    segmentation_s = measure_min_time(lambda: list(map(segment_nuclei, images)))
    yield _format_row(
        "Segment: megapixels",
        "A scikit-image watershed",
        item_count=sum(rgb.size for rgb in images) / 3e6,
        molpath_s=segmentation_s,
        reference_s=measure_min_time(
            lambda: list(map(_segment_with_watershed, images)), repeat_count=2
        ),
        target="2x",
    )
    yield _format_row(
        "Measure: nuclei",
        "`regionprops` with `graycomatrix`",
        item_count=nucleus_count,
        molpath_s=measure_min_time(lambda: [measure_nuclei(*pair) for pair in segmented_images]),
        reference_s=measure_min_time(
            lambda: list(map(_measure_with_skimage, images, label_images, strict=True)),
            repeat_count=1,
        ),
        target="20x",
    )
    yield from _benchmark_sparse_codes(feature_tables)
    yield _benchmark_cox_screen()
    yield _format_row(
        f"960 features: regions of {nucleus_count / len(images):.0f} nuclei",
        "Segmenting the same regions",
        item_count=len(images),
        molpath_s=measure_min_time(lambda: list(map(_compute_region_features, feature_tables))),
        reference_s=segmentation_s,
        target="1x",
    )
    if true_labels:
        yield [
            "MoNuSeg: Dice / AJI / PQ",
            "A scikit-image watershed",
            _format_mean_scores(true_labels, label_images),
            _format_mean_scores(true_labels, map(_segment_with_watershed, images)),
            "",
            "0.81 / 0.64 / 0.60",
        ]


def _benchmark_sparse_codes(feature_tables: Sequence[np.ndarray]) -> TableRows:
    features = extract_morphometry(np.vstack(feature_tables))
    features = np.nan_to_num(
        (features - np.nanmean(features, axis=0)) / np.nanstd(features, axis=0)
    )
    model = fit_sparse_coder(features, 256, 0)
    sample = features[:_ENCODED_NUCLEUS_COUNT]
    molpath_s = measure_min_time(lambda: predict_sparse_codes(model, sample, 30), repeat_count=20)
    atoms = model["atoms"].astype(float)
    for algorithm, options in (("lasso_lars", {"alpha": 0.25}), ("omp", {"n_nonzero_coefs": 15})):
        encode_with_sklearn = partial(
            sparse_encode, sample.astype(float), atoms, algorithm=algorithm, **options
        )
        yield _format_row(
            "Sparse codes: nuclei",
            f"`sparse_encode`, {algorithm}",
            item_count=_ENCODED_NUCLEUS_COUNT,
            molpath_s=molpath_s,
            reference_s=measure_min_time(encode_with_sklearn, repeat_count=2),
            target="100x",
        )


def _benchmark_cox_screen() -> TableRow:
    patient_count = 1017
    biomarker_count = 256
    rng = np.random.default_rng(0)
    biomarkers = rng.normal(size=(patient_count, biomarker_count))
    events = rng.random(patient_count) < 0.15
    times = np.ceil(rng.exponential(1500 * np.exp(-0.4 * biomarkers[:, 0])))
    frames = [pd.DataFrame({"x": column, "t": times, "e": events}) for column in biomarkers.T]
    return _format_row(
        f"Cox screen of {patient_count:,} patients: biomarkers",
        "A lifelines loop",
        item_count=biomarker_count,
        molpath_s=measure_min_time(lambda: run_cox_screen(times, events, biomarkers)),
        reference_s=measure_min_time(
            lambda: [CoxPHFitter().fit(frame, "t", "e") for frame in frames], repeat_count=1
        ),
        target="10x",
    )


def _segment_with_watershed(rgb: np.ndarray) -> np.ndarray:
    """Return a label image from a distance-transform watershed of the haematoxylin channel."""
    haematoxylin = filters.gaussian(color.rgb2hed(rgb)[..., 0], 1.5)
    mask = ndimage.binary_fill_holes(haematoxylin > filters.threshold_otsu(haematoxylin))
    distance = filters.gaussian(ndimage.distance_transform_edt(mask), 1.5)
    peaks = feature.peak_local_max(
        distance, min_distance=6, threshold_abs=2.5, exclude_border=False
    )
    markers = np.zeros(mask.shape, np.int32)
    markers[tuple(peaks.T)] = np.arange(1, len(peaks) + 1)
    return segmentation.watershed(-distance, markers, mask=mask)


def _measure_with_skimage(rgb: np.ndarray, labels: np.ndarray) -> None:
    """Compute a subset of the features of `measure_nuclei`, with the same 8 grey levels."""
    angles = np.arange(4) * np.pi / 4
    for region in measure.regionprops(labels, cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)):
        for name in _REGION_PROPERTIES:
            getattr(region, name)
        matrix = feature.graycomatrix(region.image_intensity // 32, [4], angles, 8, symmetric=True)
        for name in _TEXTURE_PROPERTIES:
            feature.graycoprops(matrix, name)


def _compute_region_features(feature_table: np.ndarray) -> None:
    features = np.nan_to_num(reduce_measurements(feature_table))
    xy_um = feature_table[:, :2] * 0.25
    compute_region_features(features, xy_um, np.array([features.min(0), features.max(0)]))


def _format_mean_scores(
    true_labels: Iterable[np.ndarray], predicted_labels: Iterable[np.ndarray]
) -> str:
    """Format the mean Dice, AJI and PQ over pairs of label images."""
    scores = [score_labels(*pair) for pair in zip(true_labels, predicted_labels, strict=True)]
    return " / ".join(f"{score:.3f}" for score in np.mean(scores, 0))


def _format_row(
    step: str,
    reference: str,
    *,
    item_count: float,
    molpath_s: float,
    reference_s: float,
    target: str,
) -> TableRow:
    return [
        step,
        reference,
        f"{item_count / molpath_s:,.1f}",
        f"{item_count / reference_s:,.1f}",
        f"{reference_s / molpath_s:,.1f}x",
        target,
    ]
