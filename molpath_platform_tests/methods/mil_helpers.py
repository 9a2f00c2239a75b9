"""Builders of in-memory patients for the tests of MIL methods."""

import numpy as np

from molpath_platform.methods.base import Bag, EncodedTiles, Patient, Target, TrainingData
from molpath_platform.slides.features import Features


def build_grid(row_count, column_count, spacing_px=224):
    """Return the coordinates of a full grid of tiles in row-major order, shape (tiles, 2)."""
    y, x = np.divmod(np.arange(row_count * column_count), column_count)
    return np.column_stack([x, y]) * spacing_px


def build_patient(slides):
    """Build a patient from the `EncodedTiles` of each slide."""
    bags = [
        Bag(
            str(index),
            str(index),
            len(slide.values),
            slide.values.mean(axis=0),
            lambda slide=slide: Features(slide.values, slide.xy),
        )
        for index, slide in enumerate(slides)
    ]
    return Patient("patient", bags)


def build_training_data(slides):
    """Build one patient for each slide, with alternating classes and two inner splits."""
    indices = np.arange(len(slides))
    target = Target("classes", indices % 2, np.zeros(len(slides), bool), ("a", "b"))
    folds = indices // 2 % 4
    splits = [(indices[folds != fold], indices[folds == fold]) for fold in range(2)]
    return TrainingData([build_patient([slide]) for slide in slides], target, splits, seed=0)


def simulate_noise_slide(seed, row_count=5, column_count=6):
    """Simulate a full grid of tiles with four standard normal features."""
    values = np.random.default_rng(seed).normal(size=(row_count * column_count, 4))
    return EncodedTiles(values.astype(np.float32), build_grid(row_count, column_count))


def predict_slides(method, arrays, slides, options):
    """Predict the patient who has `slides`."""
    return method.predict(arrays, build_patient(slides), slides, options)
