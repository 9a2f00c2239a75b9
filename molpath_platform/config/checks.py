"""Validate references between config sections, and format pydantic's validation errors."""

from collections.abc import Iterator

from pydantic import ValidationError

from molpath_platform.config.analyses import Analysis, Association
from molpath_platform.config.cron import check_cron
from molpath_platform.config.manifest import TrainedGate
from molpath_platform.config.schema import Config
from molpath_platform.config.studies import Study
from molpath_platform.config.tiles import Gate
from molpath_platform.errors import format_suggestion


def format_validation_errors(error: ValidationError, prefix: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield a `key: message` line for each failure in `error`.

    Args:
        error: The error that pydantic raised.
        prefix: Key path of the validated section, prepended to each key.
    """
    for detail in error.errors():
        key_path = [*prefix, *(str(part) for part in detail["loc"] if "[" not in str(part))]
        message = detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "missing":
            message = "is required. Add it."
        elif detail["type"] in ("model_type", "dict_type"):
            message = "must be a mapping of `key: value` lines."
        elif detail["type"] != "value_error":
            message = f"{message.replace('Input should', 'must')}, not {detail['input']!r}."
        yield f"{'.'.join(key_path) or 'top level'}: {message}"


def check_config(config: Config) -> Iterator[str]:
    """Yield a `key: message` line for each error in `config` that does not depend on a method."""
    yield from _check_name_collisions(config)
    yield from _check_cohorts(config)
    for gate_name in set(config.tiles.gates) - config.gates.keys():
        yield f"tiles.gates: no gate {gate_name!r}. {format_suggestion(gate_name, config.gates)}"
    for name, gate in config.gates.items():
        yield from _check_gate(config, name, gate)
    for name, study in config.studies.items():
        yield from _check_study(config, name, study)
    yield from _check_nuclei(config)
    for section in ("survival", "associations"):
        for name, analysis in getattr(config, section).items():
            yield from _check_analysis(config, f"{section}.{name}", analysis)


def _check_name_collisions(config: Config) -> Iterator[str]:
    for section in ("cohorts", "gates", "studies", "survival", "associations"):
        names_by_key: dict[str, str] = {}
        for name in getattr(config, section):
            first_name = names_by_key.setdefault(name.casefold().replace("-", "_"), name)
            if first_name != name:
                yield (
                    f"{section}.{name}: collides with {first_name} in file and asset names. "
                    "Rename one."
                )


def _check_cohorts(config: Config) -> Iterator[str]:
    for name, cohort in config.cohorts.items():
        if problem := check_cron(cohort.schedule):
            yield (
                f"cohorts.{name}.schedule: must be a five-field cron expression such as "
                f'"0 2 * * *", not {cohort.schedule!r}: {problem}.'
            )
        if cohort.pam50 and cohort.pam50.scaling_from:
            source = config.cohorts.get(cohort.pam50.scaling_from)
            if source is None or source.pam50 is None or source.pam50.scaling_from:
                yield (
                    f"cohorts.{name}.pam50.scaling_from: must name a cohort that has `pam50` "
                    f"without `scaling_from`, not {cohort.pam50.scaling_from!r}."
                )


def _check_nuclei(config: Config) -> Iterator[str]:
    slide_cohorts = [name for name, cohort in config.cohorts.items() if cohort.slides]
    for name in config.nuclei.cohorts:
        if name not in slide_cohorts:
            yield (
                f"nuclei.cohorts: no cohort {name!r} with slides. "
                f"{format_suggestion(name, slide_cohorts)}"
            )
    yield from check_nuclei_mpp("nuclei", config.nuclei.resolved_tiles.mpp)


def check_nuclei_mpp(key: str, mpp: float) -> Iterator[str]:
    """Yield a message for the config section `key` if nuclei cannot be segmented at `mpp`."""
    if not 0.1 <= mpp <= 1:
        yield f"{key}.tiles.mpp: nucleus segmentation requires 0.1 to 1 µm/px, not {mpp:g}."


def _check_analysis(config: Config, key: str, analysis: Analysis | Association) -> Iterator[str]:
    if analysis.cohort not in config.cohorts:
        yield f"{key}.cohort: no such cohort. {format_suggestion(analysis.cohort, config.cohorts)}"
    elif (
        isinstance(analysis, Analysis)
        and analysis.horizons_years
        and isinstance(analysis.time, tuple)
        and not config.cohorts[analysis.cohort].time_unit
    ):
        yield f"{key}.horizons_years: set `time_unit` on cohort {analysis.cohort}."


def _check_gate(config: Config, name: str, gate: Gate) -> Iterator[str]:
    is_builtin = not gate.train and not isinstance(gate, TrainedGate)
    if is_builtin and (gate.kind != "tissue" or gate.keep or gate.options):
        yield (
            f"gates.{name}.train: list the cohorts with examples. Only a tissue gate without "
            "`keep` and `options` needs none."
        )
    for cohort_name in gate.train:
        cohort = config.cohorts.get(cohort_name)
        if cohort is None:
            yield (
                f"gates.{name}.train: no cohort {cohort_name!r}. "
                f"{format_suggestion(cohort_name, config.cohorts)}"
            )
        elif not (cohort.labelled_tiles or (cohort.slides and cohort.annotations)):
            yield f"gates.{name}.train: {cohort_name} needs `annotations` or `labelled_tiles`."


def list_base_studies(config: Config, name: str) -> list[str]:
    """Follow `init_from` from the study `name`, until a study is undefined or repeats.

    Returns:
        The study names, starting with `name`.
    """
    chain = [name]
    while (base_name := config.studies[chain[-1]].init_from) in config.studies.keys() - chain:
        chain.append(str(base_name))
    return chain


def _check_study(config: Config, name: str, study: Study) -> Iterator[str]:
    key = f"studies.{name}"
    for role in ("train", "apply", "calibrate_on"):
        for cohort in getattr(study, role):
            if cohort not in config.cohorts:
                yield (
                    f"{key}.{role}: no cohort {cohort!r}. "
                    f"{format_suggestion(cohort, config.cohorts)}"
                )
            elif config.cohorts[cohort].input_directory is None:
                yield f"{key}.{role}: cohort {cohort} needs `slides` or `features`."
    chain = list_base_studies(config, name)
    if (base_name := config.studies[chain[-1]].init_from) is not None:
        yield (
            f"{key}.init_from: study {base_name!r} is undefined or forms a cycle. "
            f"{format_suggestion(base_name, config.studies.keys() - chain)}"
        )
    cohorts = [config.cohorts[name] for name in study.cohorts if name in config.cohorts]
    has_only_features = any(cohort.features and not cohort.slides for cohort in cohorts)
    if has_only_features and any(cohort.slides and not cohort.features for cohort in cohorts):
        yield (
            f"{key}: mixes cohorts of slides and of precomputed features, whose embeddings cannot "
            "be compared. Give every cohort `slides`, or every cohort `features`."
        )
