"""Declarations of the tables of models and predictions."""

from molpath_platform.warehouse.schema import (
    COHORT,
    MODEL_COLUMNS,
    PATIENT,
    REASON,
    SLIDE_ID,
    SPLIT,
    TILE_POSITION,
    Table,
)

_PREDICTION = f"""{MODEL_COLUMNS}{PATIENT}{SPLIT}
    fold INTEGER The zero-based index of the fold in which this patient was held out.
    label VARCHAR The true class or number, where known.
    predicted VARCHAR The predicted class.
    confidence DOUBLE The calibrated probability of the predicted class. A rare one's can be low.
    risk DOUBLE For a time to an event: the log hazard, in SDs of held-out training patients.
    value DOUBLE The predicted number, for a numeric target."""
_PREDICTION_SET = """
    prediction_set VARCHAR[] The classes that cannot be ruled out. More than one means unsure."""
_SCORE = """
    class VARCHAR The class.
    score DOUBLE The calibrated probability of the class."""

PREDICTION_TABLES: dict[str, Table] = {
    "models": Table(
        "Each study's model.",
        f"""{MODEL_COLUMNS}
    method VARCHAR The method.
    trained_at TIMESTAMP When this version was first trained, in UTC.
    kind VARCHAR classes, number, survival or none.
    classes VARCHAR[] The classes, in the order of `scores`.
    n_patients INTEGER The number of labelled patients, including held-out patients.
    contract VARCHAR The required input signature, as JSON: encoder, tile size, mpp and stain.
    options VARCHAR The method's options, as JSON.
    simulated BOOLEAN Whether the project's data is simulated.{REASON}""",
        has_history=True,
    ),
    "patient_predictions": Table(
        "A prediction per patient and target.",
        f"""{_PREDICTION}{_PREDICTION_SET}
    unfamiliar BOOLEAN Whether any of the patient's slides is out of distribution.
    tile_spread DOUBLE For a mean over tiles: its standard error times sqrt(tile count).
    model_value DOUBLE The number before `calibrate_on`. Null if it was not recalibrated.""",
        has_history=True,
    ),
    "repeat_predictions": Table(
        "An out-of-fold prediction per patient, target and repeat of the cross-validation.",
        f"""{_PREDICTION}{_PREDICTION_SET}
    repeat INTEGER The zero-based repeat. The other prediction tables hold repeat 0.
    scores DOUBLE[] The probability of each of `models.classes`.
    thresholds DOUBLE[] The Youden threshold of each class, learned without this patient.""",
    ),
    "cohort_shift": Table(
        "Whether the features of each scored cohort differ from those of the training patients.",
        f"""{MODEL_COLUMNS}{COHORT}
    n INTEGER The number of tested patients: those who did not train the model.
    distance DOUBLE The distance between the means, in units of a patient's distance from the mean.
    spread_ratio DOUBLE The patients' distance from the training mean, relative to held-out ones'.
    p DOUBLE The approximate p-value of the larger of the two differences.
    is_shifted BOOLEAN Whether p is below 0.01. False for the training patients.{REASON}""",
    ),
    "patient_scores": Table(
        "Each patient's probability of each class.",
        f"""{MODEL_COLUMNS}{PATIENT}{_SCORE}
    threshold DOUBLE The class's threshold, learned without this patient: Youden's, or the study's.
    model_score DOUBLE The probability before `calibrate_on`. Null if it was not recalibrated.""",
        has_history=True,
    ),
    "slide_predictions": Table(
        "A prediction per slide and target.",
        f"""{_PREDICTION}{SLIDE_ID}
    scores DOUBLE[] The probability of each of `models.classes`.
    n_tiles INTEGER The number of scored tiles.
    novelty DOUBLE The distance from the training slides. Above 1 is unfamiliar.
    unfamiliar BOOLEAN Whether the slide is out of distribution.""",
        has_history=True,
    ),
    "tile_predictions": Table(
        "A prediction per tile and target.",
        f"""{_PREDICTION}{SLIDE_ID}{TILE_POSITION}
    tile INTEGER The tile's row index in the slide's embeddings.
    scores FLOAT[] The probability of each of `models.classes`.
    attention FLOAT The tile's fraction of the patient's attention.""",
        has_history=True,
    ),
    "tile_calls": Table(
        "How many of each patient's rows of `tile_predictions` predict each class.",
        f"""{MODEL_COLUMNS}{PATIENT}
    predicted VARCHAR The predicted class.
    n_tiles INTEGER The number of tiles, excluding those with zero attention.""",
    ),
}
