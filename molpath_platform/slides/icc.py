"""Convert a slide's pixels from its scanner's colour space to sRGB."""

import io

import numpy as np
from PIL import Image, ImageCms

from molpath_platform.errors import SlideError, SlideFailureCode
from molpath_platform.slides.levels import Level, PixelArray


def build_srgb_transform(profile_bytes: bytes) -> ImageCms.ImageCmsTransform:
    """Build the transform from an ICC profile to sRGB, with the profile's own rendering intent.

    Raises:
        SlideError: `profile_bytes` is not an RGB profile.
    """
    try:
        profile = ImageCms.getOpenProfile(io.BytesIO(profile_bytes))
        intent = ImageCms.Intent(ImageCms.getDefaultIntent(profile))
        return ImageCms.buildTransform(
            profile, ImageCms.createProfile("sRGB"), "RGB", "RGB", intent
        )
    except (ImageCms.PyCMSError, ValueError) as error:
        raise SlideError(
            f"The slide's ICC profile is invalid ({error}). Export the slide again, or remove "
            "`tiles.apply_icc`.",
            SlideFailureCode.UNREADABLE,
        ) from error


class SrgbLevel:
    """Apply a colour transform to the regions of another level.

    Args:
        level: The level in the scanner's colour space.
        transform: The result of `build_srgb_transform`.
    """

    def __init__(self, level: Level, transform: ImageCms.ImageCmsTransform) -> None:
        self.downsample = level.downsample
        self._level = level
        self._transform = transform

    def read_region(self, x: int, y: int, side_px: int, size_px: int) -> PixelArray:
        region = Image.fromarray(self._level.read_region(x, y, side_px, size_px))
        return np.asarray(self._transform.apply(region))
