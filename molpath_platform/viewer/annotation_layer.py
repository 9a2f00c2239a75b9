"""The layer of a slide's annotated regions."""

import shapely

from molpath_platform.cohorts.annotations import read_annotations
from molpath_platform.cohorts.region_names import is_artefact_name, select_region_name
from molpath_platform.errors import SlideError
from molpath_platform.viewer.deep_zoom import DeepZoomImage
from molpath_platform.viewer.errors import ErrorCode, ViewerError
from molpath_platform.viewer.responses import Json
from molpath_platform.viewer.snapshot import Snapshot
from molpath_platform.warehouse.schema import Row

_COORDINATE_DECIMALS = 1


def build_annotation_layer(snapshot: Snapshot, slide: Row, image: DeepZoomImage) -> Json:
    """Return the regions in the annotation file of `slide`, whose open file is `image`."""
    directory = snapshot.project.config.cohorts[slide["cohort"]].annotations
    if directory is None or slide["annotation_path"] is None:
        raise ViewerError(ErrorCode.UNAVAILABLE, "This slide has no annotation file.")
    try:
        path = directory / slide["annotation_path"]
        areas = read_annotations(path, image.bounds[:2], image.y_scale).compute_areas()
    except (SlideError, OSError) as error:
        raise ViewerError(ErrorCode.UNREADABLE, f"{slide['annotation_path']}: {error}") from None
    regions = [
        {
            "name": select_region_name(names),
            "is_artefact": any(map(is_artefact_name, names)),
            "polygons": [
                [
                    shapely.get_coordinates(ring).round(_COORDINATE_DECIMALS).tolist()
                    for ring in shapely.get_rings(part)
                ]
                for part in shapely.get_parts(geometry)
                if part.area
            ],
        }
        for names, geometry in areas.items()
    ]
    return {"regions": regions}
