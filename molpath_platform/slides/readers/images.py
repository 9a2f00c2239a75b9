"""Read a PNG or JPEG image as a slide with one level."""

from contextlib import ExitStack
from pathlib import Path

import imagecodecs
from PIL import Image, ImageOps

from molpath_platform.slides.levels import ImageLevel
from molpath_platform.slides.pixel_formats import (
    convert_to_rgb,
    describe_bit_depth,
    infer_significant_bits,
)
from molpath_platform.slides.pyramids import FocalStack
from molpath_platform.slides.readers.checks import build_not_brightfield_error, check_untiled_size
from molpath_platform.slides.scenes import Scene, SlideContents

Image.MAX_IMAGE_PIXELS = None  # MAX_UNTILED_PX is checked before decoding.


def read_image(path: Path, resources: ExitStack) -> SlideContents:
    """Decode the image in `path`. `resources` receives the open file."""
    file = resources.enter_context(Image.open(path, formats=["PNG", "JPEG"]))
    check_untiled_size(file.width * file.height)
    if Image.getmodebase(file.mode) == "L":
        raise build_not_brightfield_error("the image has one channel")
    image: Image.Image = file
    notes: list[str] = []
    if file.tile[0].args == "RGB;16B":  # Pillow keeps only the high byte.
        pixels = imagecodecs.png_decode(path.read_bytes())
        significant_bits = infer_significant_bits([pixels])
        notes = describe_bit_depth(significant_bits)
        image = Image.fromarray(convert_to_rgb(pixels, significant_bits))
        image.info = file.info
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    level = ImageLevel(image)
    scene = Scene("", *image.size, lambda: FocalStack([lambda _: level], notes))
    return SlideContents(str(file.format).lower(), [scene], lambda: file.info.get("icc_profile"))
