"""A contact sheet: a grid of captioned thumbnails in one JPEG."""

import io
import math
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw

MAX_THUMBNAIL_COUNT = 48
_MAX_COLUMN_COUNT = 8
_THUMBNAIL_SIDE_PX = 160
_CAPTION_HEIGHT_PX = 16
_MARGIN_PX = 6
_MAX_CAPTION_LENGTH = 24


def render_contact_sheet(images: Sequence[tuple[str, Path]]) -> bytes:
    """Render thumbnails of `images` in row-major order as a JPEG.

    Args:
        images: The caption and the file of each image. It must not be empty.
    """
    column_count = min(len(images), _MAX_COLUMN_COUNT)
    row_count = math.ceil(len(images) / _MAX_COLUMN_COUNT)
    cell_width_px = _THUMBNAIL_SIDE_PX + _MARGIN_PX
    cell_height_px = _THUMBNAIL_SIDE_PX + _CAPTION_HEIGHT_PX + _MARGIN_PX
    sheet = Image.new("RGB", (column_count * cell_width_px, row_count * cell_height_px), "white")
    for index, (caption, path) in enumerate(images):
        row_index, column_index = divmod(index, column_count)
        x = column_index * cell_width_px
        y = row_index * cell_height_px
        with Image.open(path) as image:
            image.thumbnail((_THUMBNAIL_SIDE_PX, _THUMBNAIL_SIDE_PX))
            sheet.paste(image, (x, y + _CAPTION_HEIGHT_PX))
        ImageDraw.Draw(sheet).text((x, y + 2), caption[:_MAX_CAPTION_LENGTH], fill="black")
    stream = io.BytesIO()
    sheet.save(stream, "JPEG", quality=85)
    return stream.getvalue()
