"""Declarations of the tables of recalibrations and decision curves."""

from molpath_platform.warehouse.schema import INTERVAL, MODEL_COLUMNS, REASON, SPLIT, Table

CALIBRATION_TABLES: dict[str, Table] = {
    "calibrations": Table(
        "What `calibrate_on` and `threshold` fitted, for each target and calibration fold.",
        f"""{MODEL_COLUMNS}
    stage INTEGER The order of application, from 0. An imported model's own stages come first.
    cohorts VARCHAR[] The cohorts whose labelled patients it was fitted to.
    fold INTEGER The calibration fold that was left out. Null for the fit that scores new patients.
    n INTEGER The number of patients that it was fitted to.
    scale DOUBLE The multiplier of the log probabilities, or of a number. Null if not recalibrated.
    shift DOUBLE[] The offset of each of `models.classes`, or of a number.
    class VARCHAR The class that `threshold` names.
    n_class INTEGER The number of those patients who have that class.
    metric VARCHAR sensitivity or specificity.
    required DOUBLE The value of that metric that `threshold` asks for.
    confidence DOUBLE The probability of reaching it. Null if it is reached on average.
    is_extrapolated BOOLEAN Whether there were so few patients that normal logits were assumed.
    threshold DOUBLE The probability from which the class is called.{REASON}""",
    ),
    "decision_curves": Table(
        "The net benefit of treating patients whose probability of a class reaches a threshold.",
        f"""{MODEL_COLUMNS}
    cohort VARCHAR The cohort scored. Null for several training cohorts together.{SPLIT}
    class VARCHAR The class, against the rest.
    threshold DOUBLE The probability at which treating and not treating are equally good.
    net_benefit DOUBLE Per patient: true positives, less false positives times its odds.{INTERVAL}
    treat_all DOUBLE The net benefit of treating every patient. That of treating none is 0.
    n INTEGER The number of patients.""",
    ),
}
