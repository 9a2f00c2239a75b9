"""The `Method` base class, with its input and output types.

A method only fits and predicts. The platform handles folds, calibration, metrics and reports.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, cast

import numpy as np
import polars as pl
from numpy.typing import NDArray

from molpath_platform.config.fields import StrictModel
from molpath_platform.config.schema import Config
from molpath_platform.config.studies import Study, TargetKind
from molpath_platform.config.tiles import Tiles
from molpath_platform.encoders.weights import Weights
from molpath_platform.methods.explanations import Decision, TileLayers
from molpath_platform.methods.expression import GeneContrast, LabelConfidence, TableReader
from molpath_platform.warehouse.schema import MODEL_COLUMNS, Row, Table

if TYPE_CHECKING:
    from molpath_platform.reports.content import Section
    from molpath_platform.reports.target import TargetReport
    from molpath_platform.slides.features import Features

type InputKind = Literal["embeddings", "pixels", "nuclei", "regions", "expression", "wild_type"]
type Arrays = dict[str, np.ndarray]
type IndexArray = NDArray[np.intp]
type RowsByTable = Mapping[str, Sequence[Row]]

FIT_COLUMNS = f"""{MODEL_COLUMNS}
    fold INTEGER The fold that was left out. Null for the final model."""
PATIENT_COLUMNS = f"""{MODEL_COLUMNS}
    cohort VARCHAR The cohort.
    patient_id VARCHAR The patient."""


@dataclass(frozen=True)
class Biopsy:
    """The additional data of one slide, for a method whose `inputs` include `regions`."""

    extent_px: int
    """The side of a tile in level-0 pixels."""
    mpp: float
    """Microns per level-0 pixel."""
    load_regions: Callable[[], Mapping[tuple[int, int], np.ndarray]]
    """Loads the nuclear measurements of each candidate region, keyed by its top-left corner."""
    load_cancer_xy: Callable[[], np.ndarray | None]
    """Loads the corners of the cancer tiles. Returns None without annotations or a tumour gate."""


@dataclass(frozen=True, eq=False)
class Bag:
    """The tiles of one slide, loaded from disk on demand."""

    slide_id: str
    content_digest: str
    """A digest of the bag's content, used in cache keys and to detect duplicate slides."""
    n_tiles: int
    mean: np.ndarray
    """The mean tile embedding, shape (features,)."""
    load_features: Callable[[], Features]
    """Loads every tile's embedding, a sample of the tiles' pixels, or a sample of the nuclei."""
    stream_features: Callable[[], Iterator[Features]] | None = None
    """Yields the pixels of every tile in batches. Set only if `inputs` include `pixels`."""
    fingerprint: str | None = None
    preparation: str | None = None
    n_nuclei: int = 0
    biopsy: Biopsy | None = None

    def iter_batches(self) -> Iterator[Features]:
        """Iterate over all tiles: in streamed batches if possible, otherwise as one batch."""
        return self.stream_features() if self.stream_features else iter([self.load_features()])


@dataclass(frozen=True, eq=False)
class Patient:
    """The slides of one patient, and the patient-level inputs that some methods use."""

    id: str
    slides: Sequence[Bag]
    expression: tuple[float, ...] | None = None
    """Expression of the subtyping genes. Set only if `inputs` include `expression`."""
    is_all_wild_type: bool = False
    """Whether all of the study's genes are wild type. Set only if `inputs` include `wild_type`."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """For each of `Method.patient_column_options`, the patient's value as text, or None.

    An option that lists several columns gives a tuple of such values.
    """

    @cached_property
    def mean(self) -> NDArray[np.float64]:
        """The mean embedding over the tiles of all slides, shape (features,)."""
        slide_means = np.array([bag.mean for bag in self.slides], np.float64)
        return np.average(slide_means, axis=0, weights=[bag.n_tiles for bag in self.slides])


@dataclass(frozen=True)
class Target:
    """The values to predict, one per patient."""

    kind: TargetKind
    values: np.ndarray
    """Class indices, numbers or survival times, depending on `kind`."""
    events: NDArray[np.bool_]
    """For survival targets: whether the event was observed."""
    classes: tuple[str, ...] = ()

    def __getitem__(self, indices: IndexArray) -> Target:
        return Target(self.kind, self.values[indices], self.events[indices], self.classes)

    @property
    def n_outputs(self) -> int:
        """The number of classes, or 1 for a numeric or survival target."""
        return len(self.classes) or 1


@dataclass(frozen=True)
class Variant:
    """One of the models that a study fits for each target. The main model has no name."""

    name: str | None = None
    preparations: Sequence[str | None] | None = None
    """If set, the model trains on and scores only slides with these preparations."""
    versus_rest: str | None = None
    """If set, the model classifies this class against all other classes combined."""
    is_part: bool = False
    """Whether this is an ensemble member of the main model, which is not fitted separately."""


@dataclass(frozen=True)
class TrainingData:
    """The input of `Method.fit`."""

    patients: Sequence[Patient]
    target: Target
    splits: Sequence[tuple[IndexArray, IndexArray]]
    """Inner (training, validation) indices into `patients`, for tuning and early stopping."""
    seed: int
    variant: str | None = None
    weights: Weights | None = None
    """The weights that `Method.get_pretrained_source` names."""
    base_model: Arrays | None = None
    """The arrays of the model that `init_from` or `Method.get_base_model_version` names."""
    get_checkpoint_path: Callable[[str], Path] | None = None
    """Maps a name to a checkpoint path. The files are deleted when the fit completes."""


@dataclass(frozen=True)
class FitResult:
    """The output of `Method.fit`."""

    arrays: Arrays
    """The model's parameters, which are stored and passed to `Method.predict`."""
    held_out: NDArray[np.float64] | None = None
    """Outputs of inner fits on held-out patients, shape (patients, outputs). NaN if unavailable."""
    classes: tuple[str, ...] = ()
    """The names of the clusters that an unsupervised method found."""
    tables: Mapping[str, pl.DataFrame] = field(default_factory=dict)
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class EncodedTiles:
    """What `Method.encode` returned for all tiles of one slide."""

    values: np.ndarray
    """Shape (tiles, ...). For a method that does not override `encode`, the embeddings."""
    xy: np.ndarray | None = None
    """The top-left corners in level-0 pixels, shape (tiles, 2). None if the input has none."""


@dataclass(frozen=True)
class Prediction:
    """The output of `Method.predict`: logits, a number or a log risk in the last axis."""

    patient: np.ndarray
    """Shape (outputs,)."""
    slides: np.ndarray
    """Shape (slides, outputs)."""
    tiles: np.ndarray | None
    """Shape (tiles, outputs), concatenated in the order of the slides."""
    attention: np.ndarray | None = None
    """The weight of each tile in the patient's output, shape (tiles,)."""
    calls: np.ndarray | None = None
    """The class index of the patient, then of each slide. None selects the most probable class."""
    rows: RowsByTable = field(default_factory=dict)
    """The patient's rows in `Method.patient_tables`."""
    parts: Mapping[str, Prediction] = field(default_factory=dict)
    """The predictions of those `Method.parts` that could score this patient."""


class Method[OptionsT: StrictModel = Any](ABC):
    """The base class of all methods. A subclass implements `describe`, `fit` and `predict`."""

    version = 1
    """Increment it when the same training data would give a different model."""
    inputs: tuple[InputKind, ...] = ("embeddings",)
    targets: tuple[TargetKind, ...] = ("classes",)
    tiles = Tiles()
    """Default tile settings. They override the project's, and the study's override them."""
    study_defaults: ClassVar[Mapping[str, Any]] = {}
    """Default values for the config keys of a study that uses this method."""
    scales: tuple[int, ...] = (1,)
    """Zoom factors about a tile's centre. The embeddings at all factors are concatenated."""
    tables: ClassVar[Mapping[str, Table]] = {}
    """The tables that `fit` returns. Each starts with FIT_COLUMNS, which the platform fills."""
    patient_tables: ClassVar[Mapping[str, Table]] = {}
    """The tables that `predict` and `analyse_cohort` return. The platform fills PATIENT_COLUMNS."""
    patient_column_options: tuple[str, ...] = ()
    """The options that name one or more clinical columns, which fill `Patient.columns`."""
    parts: tuple[str, ...] = ()
    """The names of the ensemble members, which are reported as variants."""
    averaged_quantity: Literal["outputs", "probabilities"] | None = None
    """The per-tile quantity whose mean is the patient's output, or None if it is not a mean."""
    saliency_name: str | None = None
    """For a method that takes pixels and implements `compute_saliency`: the maps' caption."""
    uses_gpu = False
    fits_per_preparation = False
    """Whether frozen slides get a separate model."""
    Options: type[OptionsT] = cast(Any, StrictModel)
    """The schema of the study's `options`. By default, there are none."""

    @abstractmethod
    def describe(self, options: OptionsT) -> str:
        """Describe the method with these `options`, for the report's methods paragraph."""

    @abstractmethod
    def fit(self, training: TrainingData, options: OptionsT) -> FitResult:
        """Fit one model.

        Args:
            training: The patients, their target values and the inner splits.
            options: An instance of `Options`.
        """

    @abstractmethod
    def predict(
        self, arrays: Arrays, patient: Patient, tiles: Sequence[EncodedTiles], options: OptionsT
    ) -> Prediction:
        """Score one patient.

        Args:
            arrays: The model's parameters, from `fit`.
            patient: The patient to score.
            tiles: The output of `encode` for each of `patient.slides`, with its coordinates.
            options: The options that the model was fitted with.
        """

    def encode(self, arrays: Arrays, batch: Features) -> np.ndarray:
        """Reduce a batch of tiles to one row per tile. By default, return `batch.values`.

        A method that takes pixels overrides this, because a slide's pixels do not fit in memory.

        Args:
            arrays: The model's parameters, from `fit`.
            batch: Tiles of one slide.
        """
        return batch.values

    def encode_slide(self, models: Sequence[Arrays], bag: Bag) -> list[EncodedTiles]:
        """Apply `encode` to all tiles of `bag` for each of `models`, reading the slide once."""
        corners = []
        values_by_batch = []
        for batch in bag.iter_batches():
            corners.append(batch.xy)
            values_by_batch.append([self.encode(arrays, batch) for arrays in models])
        xy = None if corners[0] is None else np.vstack(cast(list[np.ndarray], corners))
        return [
            EncodedTiles(values[0] if len(values) == 1 else np.vstack(values), xy)
            for values in zip(*values_by_batch, strict=True)
        ]

    def analyse_cohort(self, arrays: Arrays, options: OptionsT, rows: RowsByTable) -> RowsByTable:
        """Compute additional rows of `patient_tables` that depend on a whole cohort.

        Args:
            arrays: The model's parameters, from `fit`.
            options: An instance of `Options`.
            rows: The rows that `predict` returned for all patients of the cohort.
        """
        return {}

    def build_gene_contrasts(
        self, options: OptionsT, read_table: TableReader
    ) -> Sequence[GeneContrast]:
        """Return the tests of gene expression between groups of one cohort's patients.

        Args:
            options: The options that the model was fitted with.
            read_table: Reads the cohort's rows of `patient_predictions` or of `patient_tables`.
        """
        return ()

    def compute_label_confidence(
        self, arrays: Arrays, options: OptionsT, profiles: np.ndarray, labels: np.ndarray
    ) -> LabelConfidence | None:
        """Measure how well labels agree with expression, if `inputs` include `expression`.

        Args:
            arrays: The parameters of the model that scored these patients.
            options: The options that the model was fitted with.
            profiles: The log expression of the subtyping genes, shape (patients, genes).
            labels: The class indices, shape (patients,).
        """
        return None

    def build_report_sections(self, report: TargetReport) -> Iterable[Section]:
        """Return the method's own sections of the report, for one target."""
        return ()

    def describe_tile_layers(self, options: OptionsT) -> TileLayers:
        """Describe the tile scores and the attention, for the report's galleries and the viewer."""
        if self.averaged_quantity:
            return TileLayers(
                "The patient's score is calibrated from the mean of the tiles' "
                f"{self.averaged_quantity}."
            )
        return TileLayers()

    def explain_decision(self, options: OptionsT, rows: RowsByTable) -> Decision | None:
        """Return the stage that gave a patient's call, or None if there is only one stage.

        Args:
            options: The options that the model was fitted with.
            rows: The patient's rows in `patient_tables`, for one target. Any may be absent.
        """
        return None

    def compute_saliency(self, arrays: Arrays, pixels: np.ndarray, output_index: int) -> np.ndarray:
        """Return a map from 0 to 1 of what in one tile raises an output, for the report.

        Args:
            arrays: The model's parameters, from `fit`.
            pixels: The tile as uint8, shape (size, size, 3).
            output_index: The class.
        """
        raise NotImplementedError(f"{type(self).__name__} sets saliency_name, but computes no map.")

    def get_prediction_details(self, rows: RowsByTable) -> dict[str, Any]:
        """Return the fields to add to a patient's result in `molpath predict`.

        Args:
            rows: The patient's rows in `patient_tables`, for one target.
        """
        return {}

    def check_study(self, study: Study, config: Config) -> Iterable[str]:
        """Return a message for each reason why the method cannot run `study`.

        Args:
            study: A study of this method, with the defaults of `tiles` and `gates` applied. It may
                have other errors, such as invalid options or an undefined cohort.
            config: The project's config.
        """
        return ()

    def get_study_warnings(self, study: Study, config: Config) -> Iterable[str]:
        """Return warnings to show with the model. The arguments are those of `check_study`."""
        return ()

    def get_exclusion_reason(self, options: OptionsT, patient: Patient) -> str | None:
        """Return the reason to exclude `patient` from training and scoring, or None."""
        return None

    def get_variants(self, options: OptionsT, classes: Sequence[str]) -> list[Variant]:
        """Return the models to fit in addition to the main one, for a target with `classes`."""
        return []

    def get_pretrained_source(self, options: OptionsT) -> str | None:
        """Return the hub id or directory of the initial weights, or None."""
        return None

    def get_base_model_version(self, options: OptionsT) -> str | None:
        """Return the version of this study's model that `options` refer to, or None."""
        return None
