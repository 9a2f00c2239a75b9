"""The routes of the viewer's HTTP API."""

import getpass
from contextlib import suppress
from pathlib import Path

import anyio
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from molpath_platform.api import reviews
from molpath_platform.errors import MolPathError
from molpath_platform.viewer import parameters, review_status, tile_layers
from molpath_platform.viewer.annotation_layer import build_annotation_layer
from molpath_platform.viewer.embedding_map import build_embedding_map
from molpath_platform.viewer.endpoints import build_route
from molpath_platform.viewer.errors import ErrorCode, ViewerError
from molpath_platform.viewer.nucleus_layers import NucleusLayers
from molpath_platform.viewer.parameters import Parameters, SlideParameters
from molpath_platform.viewer.responses import build_packed_response
from molpath_platform.viewer.runs import RunLauncher
from molpath_platform.viewer.selection import Selection, resolve_selection, select_slide_variant
from molpath_platform.viewer.similar_tiles import SimilarTiles
from molpath_platform.viewer.slide_details import describe_slide
from molpath_platform.viewer.slide_images import SlideImages, find_normalization
from molpath_platform.viewer.snapshot import Snapshot, SnapshotProvider
from molpath_platform.viewer.static_files import get_setup_error
from molpath_platform.viewer.worklist import build_worklist, describe_project
from molpath_platform.warehouse.schema import Row

_TILE_THREAD_COUNT = 4
_PREVIEW_THREAD_COUNT = 2
_IMAGE_CACHE_CONTROL = "private, max-age=3600"


class ViewerApi:
    """Answer the requests about the project at `root`. Each handler runs in a worker thread.

    Raises:
        ConfigError: The project's config is invalid.
    """

    def __init__(self, root: Path) -> None:
        self._snapshots = SnapshotProvider(root)
        self.root = self._snapshots.root
        self._images = SlideImages()
        self._nuclei = NucleusLayers()
        self._similar_tiles = SimilarTiles()
        self._runs = RunLauncher(self.root)

    def build_routes(self) -> list[Route]:
        """Return a route for each handler."""
        # These bound the memory for decoding, and keep one kind of request from delaying another.
        tiles = anyio.CapacityLimiter(_TILE_THREAD_COUNT)
        crops = anyio.CapacityLimiter(_PREVIEW_THREAD_COUNT)
        thumbnails = anyio.CapacityLimiter(_PREVIEW_THREAD_COUNT)
        return [
            build_route("GET", "project", Parameters, self._get_project),
            build_route("GET", "worklist", Parameters, self._get_worklist),
            build_route("GET", "map", Parameters, self._get_map),
            build_route("GET", "slide", SlideParameters, self._get_slide),
            build_route("GET", "tile", parameters.TileParameters, self._get_tile, tiles),
            build_route("GET", "crop", parameters.CropParameters, self._get_crop, crops),
            build_route(
                "GET", "thumbnail", parameters.ThumbnailParameters, self._get_overview, thumbnails
            ),
            build_route("GET", "layers/predictions", SlideParameters, self._get_predictions),
            build_route("GET", "layers/rejected", SlideParameters, self._get_rejected_tiles),
            build_route("GET", "layers/annotations", SlideParameters, self._get_annotations),
            build_route("GET", "layers/nuclei", parameters.NucleusParameters, self._get_nuclei),
            build_route("GET", "layers/nuclei/density", SlideParameters, self._get_density),
            build_route("GET", "similar", parameters.SimilarityParameters, self._get_similar),
            build_route("GET", "reviews", parameters.ReviewFilter, self._get_reviews),
            build_route("POST", "reviews", parameters.NewReview, self._add_review),
            build_route("POST", "reviews/undo", parameters.ReviewId, self._undo_review),
            build_route("POST", "run", Parameters, self._start_run),
        ]

    def preload_worklist(self) -> None:
        """Open the warehouse, and cache what the first screen needs."""
        with suppress(MolPathError, OSError):  # The page's own request reports it.
            self._get_project(Parameters())
            self._get_worklist(Parameters())

    def _select_study(self, query: Parameters) -> tuple[Snapshot, Selection]:
        snapshot = self._snapshots.get_snapshot()
        return snapshot, resolve_selection(snapshot, query.study, query.target)

    def _select_slide(self, query: SlideParameters) -> tuple[Snapshot, Selection, Row]:
        snapshot, selection = self._select_study(query)
        return snapshot, selection, snapshot.get_slide(query.cohort, query.slide)

    def _get_project(self, _: Parameters) -> Response:
        # The status is read first, so that the snapshot includes the results of an ended run.
        status = {
            "run": self._runs.get_status(),
            "reviews_version": review_status.compute_version(self.root),
            "reviewer": _get_login_name(),
            "setup_error": get_setup_error(),
        }
        return JSONResponse(describe_project(self._snapshots.get_snapshot()) | status)

    def _get_worklist(self, query: Parameters) -> Response:
        return JSONResponse(build_worklist(*self._select_study(query)))

    def _get_map(self, query: Parameters) -> Response:
        snapshot, selection = self._select_study(query)
        return JSONResponse(build_embedding_map(snapshot, selection.study))

    def _get_slide(self, query: SlideParameters) -> Response:
        return JSONResponse(describe_slide(*self._select_slide(query), self._images))

    def _get_tile(self, query: parameters.TileParameters) -> Response:
        snapshot = self._snapshots.get_snapshot()
        slide = snapshot.get_slide(query.cohort, query.slide)
        address = (query.level, query.column, query.row)
        if not query.stain:
            jpeg = self._images.load_tile(snapshot, slide, address)
            return _build_image_response(jpeg, query.v == slide["image_version"])
        study = resolve_selection(snapshot, query.study, None).study
        normalization = snapshot.get_derived_value(
            ("normalization", study, query.cohort, query.slide),
            lambda: find_normalization(snapshot, study, slide),
        )
        if normalization is None:
            raise ViewerError(ErrorCode.UNAVAILABLE, "This slide's stain is not normalised.")
        jpeg = self._images.load_tile(snapshot, slide, address, normalization)
        return _build_image_response(jpeg, is_cacheable=False)

    def _get_crop(self, query: parameters.CropParameters) -> Response:
        snapshot = self._snapshots.get_snapshot()
        slide = snapshot.get_slide(query.cohort, query.slide)
        jpeg = self._images.load_crop(snapshot, slide, (query.x, query.y), query.extent, query.size)
        return _build_image_response(jpeg, query.v == slide["image_version"])

    def _get_overview(self, query: parameters.ThumbnailParameters) -> Response:
        snapshot = self._snapshots.get_snapshot()
        slide = snapshot.get_slide(query.cohort, query.slide)
        jpeg = self._images.load_thumbnail(snapshot, slide, query.size)
        return _build_image_response(jpeg, query.v == slide["image_version"])

    def _get_predictions(self, query: SlideParameters) -> Response:
        snapshot, selection, slide = self._select_slide(query)
        variant = select_slide_variant(snapshot, selection, slide)
        return build_packed_response(tile_layers.build_prediction_layer(snapshot, variant, slide))

    def _get_rejected_tiles(self, query: SlideParameters) -> Response:
        snapshot, selection, slide = self._select_slide(query)
        layer = tile_layers.build_rejection_layer(snapshot, selection.study, slide)
        return build_packed_response(layer)

    def _get_annotations(self, query: SlideParameters) -> Response:
        snapshot, _, slide = self._select_slide(query)
        image = self._images.open_image(snapshot, slide)
        return JSONResponse(build_annotation_layer(snapshot, slide, image))

    def _get_nuclei(self, query: parameters.NucleusParameters) -> Response:
        snapshot, selection, slide = self._select_slide(query)
        box = (query.left, query.top, query.right, query.bottom)
        layer = self._nuclei.build_ellipse_layer(snapshot, selection.study, slide, box, query.limit)
        return build_packed_response(layer)

    def _get_density(self, query: SlideParameters) -> Response:
        snapshot, selection, slide = self._select_slide(query)
        layer = self._nuclei.build_density_layer(snapshot, selection.study, slide)
        return build_packed_response(layer)

    def _get_similar(self, query: parameters.SimilarityParameters) -> Response:
        location = (query.x, query.y) if query.tile is None else query.tile
        result = self._similar_tiles.find_neighbours(
            *self._select_slide(query), location, query.count
        )
        return JSONResponse(result, 200 if result["state"] == "ready" else 202)

    def _get_reviews(self, query: parameters.ReviewFilter) -> Response:
        snapshot = self._snapshots.get_snapshot()
        return JSONResponse(review_status.describe_reviews(snapshot, query.cohort, query.slide))

    def _add_review(self, body: parameters.NewReview) -> Response:
        review = reviews.add_review(self.root, **body.model_dump())
        return JSONResponse(review_status.describe_review(review, None), 201)

    def _undo_review(self, body: parameters.ReviewId) -> Response:
        reviews.undo_review(self.root, body.id)
        return JSONResponse({})

    def _start_run(self, _: Parameters) -> Response:
        return JSONResponse(self._runs.start_run(), 202)


def _get_login_name() -> str:
    try:
        return getpass.getuser()
    except OSError:  # A container's user may have no name.
        return ""


def _build_image_response(jpeg: bytes, is_cacheable: bool) -> Response:
    headers = {"Cache-Control": _IMAGE_CACHE_CONTROL} if is_cacheable else None
    return Response(jpeg, headers=headers, media_type="image/jpeg")
