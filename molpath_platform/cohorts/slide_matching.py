"""Match per-slide files, such as annotations and features, to their slides by name."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from molpath_platform.cohorts.links import (
    get_path_key,
    get_slide_key,
    select_by_directory,
    strip_uuid,
)
from molpath_platform.slides.discovery import WHOLE_SLIDE_SUFFIXES

_FORMAT_PATTERN = re.compile(r"(\.(geojson|json|xml|csv|index\.npz))?(\.(gz|zip))?$", re.IGNORECASE)
# Only these words are removed: `S1_2.geojson` is of the slide `S1_2`, even if only `S1` exists.
_ROLES_BY_SUFFIXES = {
    (".h5", ".hdf5", ".pt", ".npz"): "features?|feats|embeddings?|patches",
    (".npy",): "features?|feats|embeddings?|labels?|nuclei|masks?",
    (".png", ".tif", ".tiff"): "labels?|nuclei|masks?",
}
_ANNOTATION_ROLES = (
    "annotations?|annotated|annots?|anno|rois?|regions?|outlines?|contours?|objects|export(ed)?"
    "|qupath|asap"
)
# QuPath names an image of a file with several as in `a.scn - Series 1`.
_SLIDE_EXTENSIONS = "|".join(sorted(map(re.escape, WHOLE_SLIDE_SUFFIXES | {".vsi"})))
_SERIES_PATTERN = re.compile(rf"(\.ome)?({_SLIDE_EXTENSIONS})[ _-].*$")


@dataclass(frozen=True)
class FileMatches:
    """Hold the result of `match_files`."""

    paths_by_slide: dict[str, list[str]]
    """The file of each slide that has one. Several files mean that none is a better match."""
    superseded_paths: list[str]
    """The files of slides that have a better match."""
    unmatched_paths: list[str]


def list_slide_keys(path: str) -> list[str]:
    """List the keys of the slides that the file `path` may belong to, best first."""
    key = get_slide_key(_FORMAT_PATTERN.sub("", path, count=1))
    roles = next(
        (
            words
            for suffixes, words in _ROLES_BY_SUFFIXES.items()
            if path.lower().endswith(suffixes)
        ),
        _ANNOTATION_ROLES,
    )
    key_without_role = re.sub(rf"^({roles})[ ._-]+|([ ._-]+({roles}))+$", "", key)
    stripped_keys = (key, key_without_role, _SERIES_PATTERN.sub("", key))
    return list(dict.fromkeys([key, *map(get_slide_key, stripped_keys)]))


def match_files(
    slide_names: Iterable[str], paths: Iterable[str], is_listed: Callable[[str], bool]
) -> FileMatches:
    """Match files to slides by name, and by directory where names are not unique.

    Args:
        slide_names: Each slide's id after the directories of its file, as in `P01/HE`.
        paths: The files' paths, relative to their directory.
        is_listed: Whether a table lists a name with its directory. A listed file and a listed slide
            match only if their directories agree.
    """
    index = _SlideIndex(slide_names)
    ranked_paths: dict[str, list[tuple[int, str]]] = defaultdict(list)
    unmatched_paths = []
    for path in paths:
        match = index.find_slide(path)
        if match and not _are_distinct_rows(match[1], path, is_listed):
            ranked_paths[match[1]].append((match[0], path))
        else:
            unmatched_paths.append(path)
    paths_by_slide = {}
    superseded_paths: list[str] = []
    for slide_name, candidates in ranked_paths.items():
        best_rank = min(rank for rank, _ in candidates)
        best_paths = [path for rank, path in candidates if rank == best_rank]
        paths_by_slide[slide_name] = _select_nearest(slide_name, best_paths) or best_paths
        superseded_paths += (
            path for _, path in candidates if path not in paths_by_slide[slide_name]
        )
    return FileMatches(paths_by_slide, superseded_paths, unmatched_paths)


def qualify_slide_id(name: str) -> str:
    """Return the id that tells the slide `name`, such as `P01/HE`, from others named `HE`."""
    return name.replace("/", "_")


class _SlideIndex:
    """Look up slides by each spelling of their name."""

    def __init__(self, slide_names: Iterable[str]) -> None:
        self._names: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for name in slide_names:
            key = get_slide_key(name)
            self._names["key", key].append(name)
            self._names["directory", _get_last_directory(name), key].append(name)
            self._names["qualified", get_slide_key(qualify_slide_id(name))].append(name)
            self._names["barcode", strip_uuid(key)].append(name)

    def find_slide(self, path: str) -> tuple[int, str] | None:
        """Return the rank of the match and the name of the one slide of the file `path`."""
        for rank, names in enumerate(self._iterate_candidates(path)):
            if names:
                return (rank, names[0]) if len(names) == 1 else None
        return None

    def _iterate_candidates(self, path: str) -> Iterator[list[str]]:
        for key in list_slide_keys(path):
            names = self._names.get(("key", key), [])
            if len(names) > 1:
                nearby_names = self._names.get(("directory", _get_last_directory(path), key), [])
                names = _select_nearest(path, nearby_names) or names
            yield names
            yield self._names.get(("qualified", key), [])
            # Either name may lack the UUID of a GDC file, but two UUIDs must be equal.
            yield self._names.get(("barcode", key)) or self._names.get(("key", strip_uuid(key)), [])


def _get_last_directory(name: str) -> str:
    return get_path_key(name).rpartition("/")[0].rpartition("/")[2]


def _select_nearest(name: str, candidates: list[str]) -> list[str]:
    """Select those of `candidates` whose directories agree best with those of `name`."""
    path_keys = select_by_directory(get_path_key(name), map(get_path_key, candidates))
    return [candidate for candidate in candidates if get_path_key(candidate) in path_keys]


def _are_distinct_rows(slide_name: str, path: str, is_listed: Callable[[str], bool]) -> bool:
    file_name = _FORMAT_PATTERN.sub("", path, count=1)
    return (
        is_listed(slide_name) and is_listed(file_name) and not _select_nearest(path, [slide_name])
    )
