"""List a cohort's slides, feature files and per-slide files, and pair them by name."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from molpath_platform.assets.cohorts.stray_files import (
    ANNOTATION_SUFFIXES,
    find_stray_files,
    is_annotation_file,
    list_directory_files,
)
from molpath_platform.assets.project import TemporaryProject
from molpath_platform.cohorts.links import PatientLinker
from molpath_platform.cohorts.slide_matching import FileMatches, match_files, qualify_slide_id
from molpath_platform.config.cohorts import Cohort
from molpath_platform.engine.context import StepContext
from molpath_platform.engine.fingerprints import COPYING, UNREADABLE
from molpath_platform.engine.project import Project
from molpath_platform.errors import (
    ConfigError,
    InputError,
    SlideFailure,
    SlideFailureCode,
    format_list,
)
from molpath_platform.files import compute_digest
from molpath_platform.nuclei.label_images import LABEL_SUFFIXES
from molpath_platform.slides.discovery import SlideFiles, find_slides, parse_slide_id
from molpath_platform.slides.features import (
    FEATURE_SUFFIXES,
    find_coordinate_file,
    find_feature_files,
    find_settings_files,
)
from molpath_platform.warehouse.schema import Row
from molpath_platform.warehouse.unused_inputs import UnusedInputs

FAILURE_BY_PLACEHOLDER_FINGERPRINT = {
    COPYING: SlideFailure(
        SlideFailureCode.COPYING,
        "The file is still being copied. It will be read once it stops changing.",
    ),
    UNREADABLE: SlideFailure(
        SlideFailureCode.INACCESSIBLE,
        "The file cannot be opened. Check its permissions and, if it is a symbolic link, that its "
        "target exists.",
    ),
}
_SUPERSEDED_REASON = "Another file matches the name of its slide more exactly."


@dataclass(frozen=True)
class ListedFile:
    """Identify one slide or feature file."""

    slide_id: str
    name: str
    """`slide_id` after the directories of `path`, by which tables and other files refer to it."""
    path: str
    fingerprint: str


@dataclass
class CohortListing:
    """Hold the files in a cohort's directories. Paths are relative to their directory."""

    main_files: list[ListedFile]
    """The slides or, if the cohort has no `slides`, the feature files."""
    linked_features: list[ListedFile] = field(default_factory=list)
    metadata_fingerprints: dict[str, str] = field(default_factory=dict)
    """Of the files that describe feature files, such as CLAM's lists of tiles."""
    annotation_fingerprints: dict[str, str] = field(default_factory=dict)
    nucleus_label_paths: list[str] = field(default_factory=list)
    stray_files: list[UnusedInputs] = field(default_factory=list)

    def to_sources(self) -> dict[str, str]:
        """Return the fingerprints by name. A file that is only named has no fingerprint."""
        sources = {file.path: file.fingerprint for file in self.main_files}
        sources |= {f"features/{file.path}": file.fingerprint for file in self.linked_features}
        sources |= self.metadata_fingerprints
        for path, fingerprint in self.annotation_fingerprints.items():
            sources[f"annotations/{path}"] = fingerprint
        sources |= {f"nucleus_labels/{path}": "listed" for path in self.nucleus_label_paths}
        for entry in self.stray_files:
            sources |= {f"{entry.source}/{path}": "unused" for path in entry.items}
        return sources


def list_cohort_files(project: Project, cohort_name: str) -> CohortListing:
    """List and fingerprint the files of the cohort `cohort_name`.

    Raises:
        ConfigError: One of its directories does not exist.
    """
    cohort = project.config.cohorts[cohort_name]
    directory = cohort.input_directory
    assert directory is not None
    for required_directory in filter(None, (cohort.slides, cohort.features)):
        if not required_directory.is_dir():
            raise ConfigError(
                f"cohorts.{cohort_name}: there is no directory {required_directory}. Is its disk "
                "mounted?"
            )
    if isinstance(project, TemporaryProject):
        files = project.slide_files
        return CohortListing(_fingerprint_files(project, files, directory, bool(cohort.slides)))

    feature_files = find_feature_files(cohort.features) if cohort.features else []
    slides = _find_cohort_slides(cohort)
    listing = CohortListing(
        _fingerprint_files(
            project, slides if cohort.slides else feature_files, directory, bool(cohort.slides)
        )
    )
    if cohort.slides and cohort.features:
        listing.linked_features = _fingerprint_files(project, feature_files, cohort.features, False)
    feature_paths = [file.path for file in feature_files]
    metadata_paths = find_settings_files(dict.fromkeys(path.parent for path in feature_paths))
    if needs_tile_positions(cohort):
        metadata_paths += filter(None, map(find_coordinate_file, feature_paths))
    listing.metadata_fingerprints = {
        f"feature metadata/{name}": fingerprint
        for name, fingerprint in project.fingerprint_sources(*metadata_paths).items()
    }
    annotation_paths = find_annotation_files(project, cohort_name)
    for path, fingerprint in project.fingerprints.get_fingerprints(annotation_paths).items():
        listing.annotation_fingerprints[_format_relative(path, cohort.annotations)] = fingerprint
    label_paths = find_nucleus_label_files(project, cohort_name)
    listing.nucleus_label_paths = [
        _format_relative(path, cohort.nucleus_labels) for path in label_paths
    ]
    used_paths = {*feature_paths, *metadata_paths, *annotation_paths, *label_paths}
    used_paths.update(path for slide in slides for path in slide.paths)
    used_paths.update(slide.path.parent for slide in slides)
    listing.stray_files = find_stray_files(project, cohort_name, used_paths)
    return listing


def find_annotation_files(project: Project, cohort_name: str) -> list[Path]:
    """Find the files in a cohort's `annotations`, whether or not they match a slide."""
    paths = list_directory_files(project, cohort_name, "annotations")
    return list(filter(is_annotation_file, paths))


def fingerprint_annotations(project: Project, cohort_name: str) -> dict[str, str]:
    """Return the sources of a step that reads the annotations of the cohort `cohort_name`."""
    return project.fingerprint_sources(*find_annotation_files(project, cohort_name))


def guard_annotations(context: StepContext) -> None:
    """Fail a step whose sources are `fingerprint_annotations`, if many of them have disappeared."""
    if context.project.config.cohorts[context.cohort].annotations:
        context.guard_source_files("annotation files are missing", ANNOTATION_SUFFIXES)


def find_nucleus_label_files(project: Project, cohort_name: str) -> list[Path]:
    """Find the files in a cohort's `nucleus_labels`, whether or not they match a slide."""
    paths = list_directory_files(project, cohort_name, "nucleus_labels")
    return [path for path in paths if path.name.lower().endswith(LABEL_SUFFIXES)]


def needs_tile_positions(cohort: Cohort) -> bool:
    """Return whether the feature files of `cohort` are combined with slides or annotations."""
    return bool(cohort.slides or cohort.annotations)


def build_slide_rows(
    listing: CohortListing, linker: PatientLinker
) -> tuple[list[Row], list[UnusedInputs]]:
    """Pair the files of `listing`, and give each slide a unique id.

    Returns:
        A row for each slide id, with its `name` and the path columns of `slide_files`; and the
        files that belong to no row.

    Raises:
        InputError: Two annotation files or label images match a slide equally well.
    """
    main_files, copy_paths = _remove_copies(listing.main_files, linker)
    rows: list[Row] = [dict(vars(file)) for file in main_files]
    unused = [*listing.stray_files]
    feature_files, feature_copy_paths = _remove_copies(listing.linked_features, linker)
    rows += _attach_features(rows, feature_files, linker)
    reason = "It is a copy of a file of the same name in another directory."
    unused.append(UnusedInputs("file", "the cohort", copy_paths + feature_copy_paths, reason))
    rows = _resolve_shared_ids(rows, linker)
    for key, column, paths in (
        ("annotations", "annotation_path", list(listing.annotation_fingerprints)),
        ("nucleus_labels", "nucleus_labels_path", listing.nucleus_label_paths),
    ):
        matches = match_files((row["name"] for row in rows), paths, linker.is_listed_by_path)
        _attach_files(rows, column, matches)
        reason = "No slide has this name. Name each file like its slide."
        unused.append(UnusedInputs("file", key, matches.unmatched_paths, reason))
        unused.append(UnusedInputs("file", key, matches.superseded_paths, _SUPERSEDED_REASON))
    return rows, unused


def _find_cohort_slides(cohort: Cohort) -> list[SlideFiles]:
    """Find the slides, but not the thumbnails in a `features` directory inside `slides`."""
    slides = find_slides(cohort.slides) if cohort.slides else []
    if not cohort.features or cohort.slides not in cohort.features.parents:
        return slides
    return [slide for slide in slides if not slide.path.is_relative_to(cohort.features)]


def _format_relative(path: Path, directory: Path | None) -> str:
    """Return `path` relative to `directory`. `Path.relative_to` is slow for a large cohort."""
    return str(path).removeprefix(str(directory)).lstrip("/")


def _fingerprint_files(
    project: Project, slides: Sequence[SlideFiles], directory: Path, is_sampled: bool
) -> list[ListedFile]:
    fingerprint_by_path = project.fingerprints.get_fingerprints(
        (path for slide in slides for path in slide.paths), sampled=is_sampled
    )
    files = []
    for slide in slides:
        fingerprints = [fingerprint_by_path[path] for path in slide.paths]
        if slide.listing_digest:
            fingerprints.append(slide.listing_digest)
        placeholder = next(
            (state for state in FAILURE_BY_PLACEHOLDER_FINGERPRINT if state in fingerprints), None
        )
        fingerprint = placeholder or (
            compute_digest(fingerprints) if slide.companions else fingerprints[0]
        )
        path = _format_relative(slide.path, directory)
        directories = [] if isinstance(project, TemporaryProject) else path.split("/")[:-1]
        if directories and parse_slide_id(slide.path.name) != slide.slide_id:
            directories.pop()  # A DICOM series or a Zarr image is named after its directory.
        name = "/".join([*directories, slide.slide_id])
        files.append(ListedFile(slide.slide_id, name, path, fingerprint))
    return files


def _remove_copies(
    files: Iterable[ListedFile], linker: PatientLinker
) -> tuple[list[ListedFile], list[str]]:
    """Keep one of the `files` with the same id and content, and return the others' paths."""
    kept_files = []
    copy_paths = []
    seen_keys = set()
    for file in files:
        key = (file.slide_id, file.fingerprint)
        is_pending = file.fingerprint in FAILURE_BY_PLACEHOLDER_FINGERPRINT
        if key in seen_keys and not (is_pending and linker.is_listed_by_path(file.name)):
            copy_paths.append(file.path)
        else:
            kept_files.append(file)
        seen_keys.add(key)
    return kept_files, copy_paths


def _attach_features(rows: list[Row], files: list[ListedFile], linker: PatientLinker) -> list[Row]:
    """Add its feature file to each of `rows`, and return rows for the other `files`."""
    columns_by_path = {
        file.path: {"feature_path": file.path, "feature_fingerprint": file.fingerprint}
        for file in files
    }
    matches = match_files((row["name"] for row in rows), columns_by_path, linker.is_listed_by_path)
    for row in rows:
        if len(paths := matches.paths_by_slide.get(row["name"], [])) == 1:
            row |= columns_by_path.pop(paths[0], {})
    return [
        vars(file) | {"path": None} | columns_by_path[file.path]
        for file in files
        if file.path in columns_by_path
    ]


def _attach_files(rows: list[Row], column: str, matches: FileMatches) -> None:
    for row in rows:
        paths = matches.paths_by_slide.get(row["name"], [None])
        if len(paths) > 1:
            raise InputError(f"{paths[0]} and {paths[1]} annotate the same slide. Keep one.")
        row[column] = paths[0]


def _resolve_shared_ids(rows: list[Row], linker: PatientLinker) -> list[Row]:
    """Qualify the shared ids of the files that a table lists by path, and set the others aside."""
    rows_by_slide_id = defaultdict(list)
    for row in rows:
        rows_by_slide_id[row["slide_id"]].append(row)
    taken_ids = set(rows_by_slide_id)
    unique_rows = []
    for group in rows_by_slide_id.values():
        if len(group) == 1:
            unique_rows += group
            continue
        name_counts = Counter(row["name"] for row in group)
        unresolved_rows = []
        for row in group:
            qualified_id = qualify_slide_id(row["name"])
            is_unique = name_counts[row["name"]] == 1 and qualified_id not in taken_ids
            if is_unique and linker.is_listed_by_path(row["name"]):
                taken_ids.add(qualified_id)
                unique_rows.append(row | {"slide_id": qualified_id})
            else:
                unresolved_rows.append(row)
        if unresolved_rows:
            named_rows = unresolved_rows if len(unresolved_rows) > 1 else [*unresolved_rows, *group]
            paths = format_list(dict.fromkeys(map(_get_file_path, named_rows)), 4)
            message = (
                f"Different files have this slide id: {paths}. Rename or remove one, or list each "
                "with its directory in `slide_table`."
            )
            if _get_file_path(unresolved_rows[-1]).lower().endswith(FEATURE_SUFFIXES):
                message += " If they are of several encoders, set `features` to one's directory."
            failure = SlideFailure(SlideFailureCode.AMBIGUOUS_ID, message)
            unique_rows.append(unresolved_rows[0] | failure.to_columns())
    return sorted(unique_rows, key=lambda row: row["slide_id"])


def _get_file_path(row: Row) -> str:
    return row["path"] or row["feature_path"]
