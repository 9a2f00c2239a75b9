"""Define the asset keys, and plan the tilings and encoders that each cohort needs."""

import re
from collections.abc import Sequence

from molpath_platform.assets.input_specs import (
    EmbeddingSpec,
    FeatureFileSpec,
    InputSpec,
    NucleusSpec,
    PixelOptions,
    PixelSpec,
    RegionOptions,
    RegionSpec,
    format_digest_suffix,
    require_options,
)
from molpath_platform.cohorts.region_names import ALL_REGIONS, ARTEFACT_REGIONS
from molpath_platform.config.manifest import Imported
from molpath_platform.config.studies import Study
from molpath_platform.config.tiles import Nuclei, Tiles
from molpath_platform.encoders.plugin import EncoderPlugin, find_encoder_plugin
from molpath_platform.encoders.presets import resolve_imagenet_weights
from molpath_platform.encoders.selection import (
    find_model_directory,
    get_encoder_preset,
    resolve_project_tiles,
    select_weights,
)
from molpath_platform.encoders.weights import Weights
from molpath_platform.engine.project import Project
from molpath_platform.methods.common.tile_gate import parse_gate_options
from molpath_platform.methods.registry import METHODS, parse_options, resolve_study_tiles
from molpath_platform.nuclei.columns import BUNDLED_WEIGHTS_PATH

CLINICAL = "clinical"
MUTATIONS = "mutations"
SLIDES = "slides"
PATIENTS = "patients"
LABELS = "labels"
PAM50 = "pam50"
FEATURES = FeatureFileSpec().key
WAREHOUSE = "warehouse"
FILES_FACET = "files"
"""The facet of `slides` that covers the usable files, mpp and preparation, but not patient ids."""


def format_study_key(study_name: str, asset_name: str) -> str:
    """Return the key of the asset `asset_name`, such as `model`, of study `study_name`."""
    return f"studies/{study_name}/{asset_name}"


def format_survival_key(analysis_name: str) -> str:
    """Return the asset key of the survival analysis `analysis_name`."""
    return f"survival/{analysis_name}"


def format_association_key(analysis_name: str) -> str:
    """Return the asset key of the association analysis `analysis_name`."""
    return f"associations/{analysis_name}"


def format_gate_key(gate_name: str, asset_name: str) -> str:
    """Return the key of the asset `asset_name`, such as `scores`, of gate `gate_name`."""
    return f"gates/{gate_name}/{asset_name}"


def format_encoder_key(slug: str) -> str:
    """Return the asset key of an encoder, whose `slug` is a key of `AssetPlan.encoders`."""
    return f"encoders/{slug}"


class AssetPlan:
    """Plan the tilings, encoders and inputs that a project's config needs, without duplicates.

    Args:
        project: Supplies the config, and the root that local encoder paths are relative to.
    """

    def __init__(self, project: Project) -> None:
        self._project = project
        self.tilings: dict[str, Tiles] = {}
        """The tile settings, by tiling name."""
        self.tiled_cohorts: dict[str, list[str]] = {}
        """The cohorts to tile, by tiling name."""
        self.encoders: dict[str, Weights | EncoderPlugin] = {}
        """The encoders' weights or plugins, by slug."""
        self.input_specs: dict[str, InputSpec] = {}
        """The inputs to compute, by asset key."""
        self.input_spec_by_study: dict[str, InputSpec] = {}
        """The input of each study that reads slides, by study name."""
        self.feature_spec_by_study: dict[str, FeatureFileSpec] = {}
        """The input of each study that reads feature files, by study name."""
        self.pretrained_encoders: dict[str, str] = {}
        """The slug of the encoder that initialises a model, by the model's asset key."""
        self.gate_tilings: dict[str, str] = {}
        """The tiling name, by gate name."""
        self.gated_cohorts: dict[str, list[str]] = {}
        """The cohorts to score, by gate name."""

        config = project.config
        slide_cohort_names = [name for name, cohort in config.cohorts.items() if cohort.slides]
        for gate_name in config.gates:
            self._plan_gate(gate_name, slide_cohort_names)
        for study_name, study in config.studies.items():
            if self._reads_feature_files(study):
                self.feature_spec_by_study[study_name] = self._plan_feature_files(study)
            else:
                self._plan_study(study_name, study)
        for cohort_name in config.nuclei.cohorts:
            tiling = self._register_tiling(
                config.nuclei.resolved_tiles.merge_with_defaults(config.tiles)
            )
            input_spec = self._register_input(NucleusSpec(tiling), [cohort_name])
            # Segment every slide, not only those of studies.
            input_spec.studies_by_cohort[cohort_name] = []
        self._plan_untiled_cohorts(slide_cohort_names)

    def get_input_spec(self, study_name: str) -> InputSpec | FeatureFileSpec:
        """Return the input of study `study_name`."""
        return self.feature_spec_by_study.get(study_name) or self.input_spec_by_study[study_name]

    def get_input_key(self, study_name: str) -> str:
        """Return the key of the asset that provides the input of study `study_name`."""
        return self.get_input_spec(study_name).key

    def _reads_feature_files(self, study: Study) -> bool:
        """Return whether `study` reads feature files. With slides too, it does so if it can."""
        cohorts = [self._project.config.cohorts[name] for name in study.cohorts]
        if not all(cohort.slides for cohort in cohorts):
            return True
        return (
            all(cohort.features for cohort in cohorts)
            and set(METHODS[study.method].inputs) == {"embeddings"}
            and not study.gates
            and not study.encoder
        )

    def _plan_feature_files(self, study: Study) -> FeatureFileSpec:
        config = self._project.config
        regions = resolve_study_tiles(config, study).regions
        has_annotations = any(config.cohorts[name].annotations for name in study.cohorts)
        is_default = regions == config.tiles.regions or not has_annotations
        return FeatureFileSpec(None if is_default else regions)

    def _plan_gate(self, gate_name: str, slide_cohort_names: Sequence[str]) -> None:
        gate = self._project.config.gates[gate_name]
        # Annotated artefacts are among a gate's negative examples.
        regions = (ALL_REGIONS, ARTEFACT_REGIONS)
        tiles = Tiles(
            size_px=gate.size_px,
            mpp=gate.mpp,
            stain="none",
            min_tissue=0.25,
            regions=regions,
            require_he=self._project.config.tiles.require_he,
        )
        tiling = self._register_tiling(tiles)
        self.gate_tilings[gate_name] = tiling
        self.gated_cohorts[gate_name] = []
        for source_name in gate.train:
            if source_name in slide_cohort_names:
                self._add_tiled_cohort(tiling, source_name)
        if gate.train:
            options = parse_gate_options(gate)
            if options.pretrained:
                slug = self._register_weights(resolve_imagenet_weights(options.architecture))
                self.pretrained_encoders[format_gate_key(gate_name, "model")] = slug

    def _plan_study(self, study_name: str, study: Study) -> None:
        config = self._project.config
        method = METHODS[study.method]
        options = parse_options(study)
        tiles = resolve_study_tiles(config, study)
        # A method that learns cancer regions uses tumour gates for training labels, not as filters.
        cancer_gates: tuple[str, ...] = ()
        if "regions" in method.inputs:
            cancer_gates = tuple(
                name for name in tiles.gates if config.gates[name].kind == "tumour"
            )
        filter_gates = tuple(name for name in tiles.gates if name not in cancer_gates)
        tiles = tiles.model_copy(update={"gates": filter_gates})
        tiling = self._register_tiling(tiles)
        input_spec: InputSpec
        if "regions" in method.inputs:
            require_options(options, RegionOptions, study.method)
            input_spec = self._plan_regions(study_name, options, tiling, cancer_gates)
        elif "pixels" in method.inputs:
            require_options(options, PixelOptions, study.method)
            input_spec = PixelSpec(tiling, options.input_px, options.max_tiles)
        elif "embeddings" in method.inputs:
            slug = self._register_encoder(study.encoder or config.encoder, study)
            input_spec = EmbeddingSpec(tiling, slug, method.scales)
        else:
            input_spec = NucleusSpec(tiling, self._find_nuclei_override(study))
        self.input_spec_by_study[study_name] = self._register_input(
            input_spec, study.cohorts, study_name
        )
        pretrained_source = method.get_pretrained_source(options)
        if pretrained_source and not (study.init_from or study.model):
            slug = self._register_weights(pretrained_source)
            self.pretrained_encoders[format_study_key(study_name, "model")] = slug

    def _plan_regions(
        self, study_name: str, options: RegionOptions, tiling: str, cancer_gates: tuple[str, ...]
    ) -> RegionSpec:
        """Plan the nuclei and gate scores that accompany a study's pixels, and return its input."""
        study = self._project.config.studies[study_name]
        tiles = self.tilings[tiling]
        stain_settings = Tiles.model_construct(
            stain=tiles.stain,
            stain_reference=tiles.stain_reference,
            white_balance=tiles.white_balance,
            apply_icc=tiles.apply_icc,
            require_he=tiles.require_he,
        )
        nucleus_spec = NucleusSpec(
            self._register_tiling(options.region_tiles.merge_with_defaults(stain_settings)),
            self._find_nuclei_override(study),
        )
        self._register_input(nucleus_spec, study.cohorts, study_name)
        if not study.model:
            for cohort_name in study.train:
                self._add_gated_cohort(cancer_gates, cohort_name)
        cancer_regions = tuple(name.casefold() for name in options.cancer_regions)
        return RegionSpec(
            tiling,
            options.input_px,
            options.max_tiles,
            nucleus_spec.key,
            cancer_regions,
            cancer_gates,
        )

    def _plan_untiled_cohorts(self, slide_cohort_names: Sequence[str]) -> None:
        """Tile the other cohorts that have no features, and embed them if there is no study."""
        config = self._project.config
        tiled_names = {name for names in self.tiled_cohorts.values() for name in names}
        for cohort_name in slide_cohort_names:
            if cohort_name in tiled_names or config.cohorts[cohort_name].features:
                continue
            tiling = self._register_tiling(resolve_project_tiles(self._project.root, config))
            self._add_tiled_cohort(tiling, cohort_name)
            if not config.studies:
                input_spec = EmbeddingSpec(tiling, self._register_encoder(config.encoder))
                self._register_input(input_spec, [cohort_name])

    def _find_nuclei_override(self, study: Study) -> Nuclei | None:
        """Return an imported study's nucleus settings if they differ from the project's."""
        if not isinstance(study, Imported):
            return None
        imported_signature = self._compute_nuclei_signature(study.manifest.nuclei)
        project_signature = self._compute_nuclei_signature(self._project.config.nuclei)
        return None if imported_signature == project_signature else study.manifest.nuclei

    def _compute_nuclei_signature(self, nuclei: Nuclei) -> tuple[object, ...]:
        fingerprints = self._project.fingerprints.get_fingerprints(
            [nuclei.weights or BUNDLED_WEIGHTS_PATH]
        )
        return (nuclei.per_slide, *fingerprints.values())

    def _register_input(
        self, input_spec: InputSpec, cohort_names: Sequence[str], *study_names: str
    ) -> InputSpec:
        """Add the cohorts and studies to the registered input with the same key, and return it."""
        input_spec = self.input_specs.setdefault(input_spec.key, input_spec)
        for cohort_name in cohort_names:
            self._add_tiled_cohort(input_spec.tiling, cohort_name)
            input_spec.studies_by_cohort.setdefault(cohort_name, []).extend(study_names)
        return input_spec

    def _add_gated_cohort(self, gate_names: Sequence[str], cohort_name: str) -> None:
        for gate_name in gate_names:
            self._add_tiled_cohort(self.gate_tilings[gate_name], cohort_name)
            if cohort_name not in self.gated_cohorts[gate_name]:
                self.gated_cohorts[gate_name].append(cohort_name)

    def _add_tiled_cohort(self, tiling: str, cohort_name: str) -> None:
        self._add_gated_cohort(self.tilings[tiling].gates, cohort_name)
        cohort_names = self.tiled_cohorts.setdefault(tiling, [])
        if cohort_name not in cohort_names:
            cohort_names.append(cohort_name)

    def _register_tiling(self, tiles: Tiles) -> str:
        """Register `tiles`, and return the tiling's name."""
        name = f"{tiles.size_px}px_{tiles.mpp:g}mpp_{tiles.stain}".replace(".", "p")
        if tiles.max_per_slide:
            name += f"_max{tiles.max_per_slide}"
        if tiles.gates:
            name += "_gated"
        other_settings = tiles.model_dump(
            exclude={"size_px", "mpp", "stain", "max_per_slide"}, exclude_defaults=True
        )
        if tiles.stain_reference:
            other_settings["stain_reference"] = tiles.stain_reference.name
        if other_settings:
            name += format_digest_suffix(other_settings)
        return _register_unique(self.tilings, name, Tiles.model_construct(**dict(tiles)))

    def _register_encoder(self, source: str, study: Study | None = None) -> str:
        """Register `source`, the value of `encoder` for `study`, and return its slug."""
        project = self._project
        is_exported_name = isinstance(study, Imported) and source == study.manifest.encoder
        # An export names a plugin as `module:name`, so its other names select no entry point.
        preset = get_encoder_preset(project.config, study)
        if find_model_directory(project.root, source) or (is_exported_name and ":" not in source):
            return self._register_weights(source, preset)
        plugin = find_encoder_plugin(source, project.plugin_directory or project.root)
        return self._register_slug(plugin) if plugin else self._register_weights(source, preset)

    def _register_weights(self, source: str, preset: str | None = None) -> str:
        """Register `source`, a model name or a local directory, and return its slug."""
        return self._register_slug(select_weights(self._project.root, source, preset))

    def _register_slug(self, encoder: Weights | EncoderPlugin) -> str:
        slug = re.sub(r"\W+", "_", encoder.name.rpartition("/")[2], flags=re.ASCII)
        return _register_unique(self.encoders, slug, encoder)


def _register_unique[T](registry: dict[str, T], name: str, value: T) -> str:
    """Add `value` to `registry`, and return its key: `name`, with a suffix on a collision."""
    while registry.setdefault(name, value) != value:
        name += "_2"
    return name
