"""The types through which a method has its predictions checked against gene expression."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

type TableReader = Callable[[str], pl.DataFrame]
"""Reads a prediction table by name, for one cohort and target."""


class PatientGroup(NamedTuple):
    """A named set of patients of one cohort."""

    name: str
    patient_ids: Sequence[str]


class GeneContrast(NamedTuple):
    """A test of one gene's expression between two groups: a row of `expression_tests`."""

    comparison: str
    """The kind of contrast, which is stored in the column of this name."""
    gene: str
    group_a: PatientGroup
    group_b: PatientGroup


class LabelConfidence(NamedTuple):
    """How well labels agree with expression: columns of `label_confidence`, shape (patients,)."""

    ratio: np.ndarray
    is_low_confidence: np.ndarray
