"""A trained model, from a project's study or from an export, that predicts new slides."""

import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Literal

from molpath_platform.api.parameters import ParameterError, PathArgument, parse_path, require_name
from molpath_platform.api.prediction import find_input_files, predict_slides
from molpath_platform.api.prediction_result import PredictionResult
from molpath_platform.api.process_state import isolate_process_state
from molpath_platform.api.results import ProjectResults
from molpath_platform.api.temporary_project import SlideScorer, TrustedPlugins
from molpath_platform.assets.plan import format_study_key
from molpath_platform.assets.project import load_project
from molpath_platform.assets.studies.calibration import format_calibration_key
from molpath_platform.config.manifest import Imported, Manifest, read_manifest
from molpath_platform.config.schema import Config
from molpath_platform.config.studies import Study
from molpath_platform.errors import ConfigError, MolPathError
from molpath_platform.exports.destination import require_not_input
from molpath_platform.methods.base import Method
from molpath_platform.methods.registry import is_builtin_method, load_method
from molpath_platform.paths import CONFIG_NAME
from molpath_platform.studies import model_store

_MIN_MPP = 0.05
_MAX_MPP = 32


@dataclass(frozen=True, repr=False)
class Model:
    """Apply one version of a model. `load_model` and `Project.load_model` create it."""

    _manifest: Manifest
    _plugins: TrustedPlugins
    study: str | None
    """The name of the study, or None if the model was loaded from an export."""
    warnings: list[str]
    """Why the model was not current when it was loaded. Empty if it was."""

    def __repr__(self) -> str:
        return f"Model(study={self.study!r}, method={self.method!r}, version={self.version!r})"

    @property
    def version(self) -> str:
        """Return the model's version, as in the column `model_version`."""
        return self._manifest.version

    @property
    def method(self) -> str:
        """Return the name of the method that trained the model."""
        return _get_method_name(self._manifest)

    def predict(
        self,
        paths: PathArgument | Iterable[PathArgument],
        *,
        mpp: float | None = None,
        preparation: Literal["ffpe", "frozen"] | None = None,
        patient_values: Mapping[str, object] | None = None,
        tolerance: float | None = None,
        heat_map_directory: PathArgument | None = None,
    ) -> PredictionResult:
        """Score slides or feature files, each as one patient, with the pipeline's own steps.

        Args:
            paths: Files, and directories to search for them.
            mpp: The slides' µm/px, which overrides their metadata.
            preparation: How the slides were prepared.
            patient_values: The patients' value for each of the method's options that names a
                clinical column, such as `{"subtype": "HER2"}`. An option for several takes a list.
            tolerance: If set, read a sample of tiles until the standard error is this small.
            heat_map_directory: If set, write a heat map of each slide and target there.

        Returns:
            A row for each slide, target and variant. An unusable slide has one, with a `reason`.
        """
        stored_model = model_store.load_model(self._manifest.folder)
        if stored_model.method != self.method:
            raise ConfigError(
                f"The model.json and manifest.json in {self._manifest.folder} name different "
                "methods. Ask for an unmodified copy."
            )
        # Loaded again, since another project may have registered a plugin of the same name.
        method = load_method(self.method, self._plugins.project_directory)
        takes_slides = "mpp" in stored_model.contract
        _validate_slide_settings(mpp, preparation)
        self._validate_tolerance(method, tolerance, takes_slides)
        values = self._parse_patient_values(method, patient_values or {})
        output_directory = self._parse_heat_map_directory(method, heat_map_directory, takes_slides)
        if isinstance(paths, str) or not isinstance(paths, Iterable):
            paths = [paths]
        slides = find_input_files([parse_path("paths", path) for path in paths], takes_slides)
        with tempfile.TemporaryDirectory(prefix="molpath-") as directory, isolate_process_state():
            scorer = SlideScorer(
                Path(directory),
                self._manifest,
                self._plugins,
                takes_slides,
                mpp,
                preparation,
                values,
            )
            result = predict_slides(scorer, slides, tolerance, output_directory)
        return replace(result, warnings=self.warnings + result.warnings)

    def export(self, directory: PathArgument) -> Path:
        """Write the model and its card to `directory`, and return the path of the card.

        Raises:
            ConfigError: The model is an unchanged export, the study has been retrained or
                recalibrated since it was loaded, or `directory` holds files other than an earlier
                export.
        """
        from molpath_platform.exports.model import CARD_NAME, build_manifest, export_model

        output_directory = parse_path("directory", directory)
        if self.study is None:
            raise ConfigError(f"This model is exported already. Copy {self._manifest.folder}.")
        results = ProjectResults(load_project(self._plugins.project_directory))
        require_not_input(results.project.root, results.config, output_directory, self.study)
        manifest = build_manifest(results.context, self.study)
        if manifest.version != self.version:
            raise ConfigError(
                f"Study {self.study} no longer has version {self.version}. Load its model again."
            )
        if manifest.calibrations != self._manifest.calibrations:
            raise ConfigError(f"Study {self.study} has another calibration. Load its model again.")
        export_model(results.context, self.study, output_directory)
        return output_directory / CARD_NAME

    def _validate_tolerance(
        self, method: Method, tolerance: float | None, takes_slides: bool
    ) -> None:
        if tolerance is None:
            return
        if not isinstance(tolerance, Real) or not tolerance > 0:
            raise ParameterError("tolerance", f"expected a positive number, but got {tolerance!r}.")
        if not takes_slides:
            raise ParameterError("tolerance", "needs a model of slides, not of feature files.")
        if not method.averaged_quantity:
            raise ParameterError(
                "tolerance",
                f"needs a method that averages over tiles, which {self.method} does not.",
            )

    def _parse_patient_values(
        self, method: Method, patient_values: Mapping[str, object]
    ) -> dict[str, object]:
        if not isinstance(patient_values, Mapping):
            raise ParameterError("patient_values", f"expected a mapping, not {patient_values!r}.")
        values = {name: value for name, value in patient_values.items() if value not in (None, "")}
        options = method.patient_column_options
        for name in values:
            require_name("patient_values", name, options, f"patient option of {self.method}")
        return values

    def _parse_heat_map_directory(
        self, method: Method, directory: PathArgument | None, takes_slides: bool
    ) -> Path | None:
        if directory is None:
            return None
        path = parse_path("heat_map_directory", directory)
        if not takes_slides or "nuclei" in method.inputs:
            raise ParameterError(
                "heat_map_directory", "needs a model that scores the tiles of slides."
            )
        root = self._plugins.project_directory
        if (root / CONFIG_NAME).exists():
            require_not_input(root, load_project(root).config, path)
        return path


def load_study_model(root: Path, study: str) -> Model:
    """Load the last model of `study` in the project at `root`, whose config names its plugins."""
    from molpath_platform.exports.model import build_manifest

    results = ProjectResults(load_project(root))
    require_name("study", study, results.config.studies, "study")
    manifest = build_manifest(results.context, study)
    settings = results.config.studies[study]
    step_ids = [] if isinstance(settings, Imported) else [format_study_key(study, "model")]
    if settings.calibrate_on or settings.threshold:
        step_ids = [format_calibration_key(study)]
    warnings = results.list_staleness_warnings(step_ids) if step_ids else []
    encoder = _select_encoder(manifest, None, _list_encoder_names(results.config))
    plugins = TrustedPlugins(results.project.root, _get_method_name(manifest), encoder)
    return Model(manifest, plugins, study, warnings)


def load_model(
    directory: PathArgument,
    *,
    method: str | None = None,
    encoder: str | None = None,
    project_directory: PathArgument = ".",
) -> Model:
    """Load an exported model. It imports no plugin that only the export names.

    Args:
        directory: The output of `Model.export` or `molpath export model`.
        method: The name of the model's method, which permits importing it if it is a plugin.
        encoder: The name of the model's encoder, which permits importing it if it is a plugin.
        project_directory: Where plugin modules are searched first. Plugins that a valid
            `molpath.yaml` in it names need neither `method` nor `encoder`.
    """
    manifest = read_manifest(parse_path("directory", directory).resolve())
    root = parse_path("project_directory", project_directory).resolve()
    method_name = _get_method_name(manifest)
    if method not in (None, method_name):
        raise ParameterError("method", f"this model uses {method_name}, not {method}.")
    encoder_names = []
    with suppress(MolPathError):  # An export needs no project.
        config = load_project(root).config
        encoder_names = _list_encoder_names(config)
        if any(study.method == method_name for study in config.studies.values()):
            method = method_name
    if method is None and not is_builtin_method(method_name):
        raise ParameterError(
            "method",
            f"this model needs the plugin {method_name}, and an export cannot cause an import. "
            "If you trust that code, pass its name.",
        )
    load_method(method_name, root)
    plugins = TrustedPlugins(root, method, _select_encoder(manifest, encoder, encoder_names))
    return Model(manifest, plugins, None, [])


def _get_method_name(manifest: Manifest) -> str:
    return str(manifest.study.get("method") or Study.model_fields["method"].default)


def _list_encoder_names(config: Config) -> list[str | None]:
    """Return the values of `encoder` that the user wrote in `config`."""
    studies = [
        study.declared if isinstance(study, Imported) else study
        for study in config.studies.values()
    ]
    return [config.encoder, *(study.encoder for study in studies)]


def _select_encoder(
    manifest: Manifest, requested_name: str | None, config_names: list[str | None]
) -> str | None:
    """Return the user's name for the model's encoder plugin, or None if it has no such plugin."""
    if not manifest.has_encoder_plugin:
        if requested_name not in (None, manifest.encoder):
            raise ParameterError("encoder", f"this model does not use {requested_name}.")
        return None
    try:
        return manifest.select_encoder_plugin([requested_name] if requested_name else config_names)
    except ConfigError as error:
        raise ParameterError("encoder", f"{error} Or pass that name.") from None


def _validate_slide_settings(mpp: float | None, preparation: str | None) -> None:
    if mpp is not None and not (isinstance(mpp, Real) and _MIN_MPP <= mpp <= _MAX_MPP):
        raise ParameterError("mpp", f"expected {_MIN_MPP} to {_MAX_MPP} µm/px, but got {mpp!r}.")
    if preparation is not None:
        require_name("preparation", preparation, ("ffpe", "frozen"), "preparation")
