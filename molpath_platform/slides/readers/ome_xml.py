"""Parse the OME-XML of an OME-TIFF file or an OME-Zarr directory."""

from dataclasses import dataclass
from xml.etree.ElementTree import Element

from defusedxml import ElementTree

from molpath_platform.slides.pixel_formats import find_channel_order
from molpath_platform.slides.readers.checks import (
    convert_to_microns,
    parse_integer,
    parse_positive_float,
)


@dataclass(frozen=True)
class OmeImage:
    """Hold the metadata of one `Image` element. A field is None if the element lacks it.

    Attributes:
        name: The image's name.
        size_px: The width and height of level 0.
        mpp: The width of a level-0 pixel in µm.
        mpp_y: The height of a level-0 pixel in µm.
        objective_power: The nominal magnification.
        significant_bits: The number of bits that the samples use.
        channel_order: The indices of the red, green and blue channels, if they are separate.
    """

    name: str | None = None
    size_px: tuple[int, int] | None = None
    mpp: float | None = None
    mpp_y: float | None = None
    objective_power: float | None = None
    significant_bits: int | None = None
    channel_order: tuple[int, ...] = (0, 1, 2)


def parse_ome_images(xml: str | bytes) -> list[OmeImage]:
    """Parse each image of the OME-XML document `xml`."""
    root = ElementTree.fromstring(xml)
    power_by_objective = {
        objective.get("ID"): parse_positive_float(objective.get("NominalMagnification"))
        for objective in root.iterfind("{*}Instrument/{*}Objective")
    }
    images = []
    for image in root.iterfind("{*}Image"):
        pixels = image.find("{*}Pixels")
        if pixels is None:
            continue
        settings = image.find("{*}ObjectiveSettings")
        mpp, mpp_y = (
            convert_to_microns(pixels.get(key), pixels.get(f"{key}Unit", "µm"))
            for key in ("PhysicalSizeX", "PhysicalSizeY")
        )
        images.append(
            OmeImage(
                image.get("Name"),
                (parse_integer(pixels.get("SizeX")), parse_integer(pixels.get("SizeY"))),
                mpp,
                mpp_y,
                None if settings is None else power_by_objective.get(settings.get("ID")),
                parse_integer(pixels.get("SignificantBits")) or None,
                _parse_channel_order(pixels.findall("{*}Channel")),
            )
        )
    return images


def _parse_channel_order(channels: list[Element]) -> tuple[int, ...]:
    # A colour is RGBA, as a signed 32-bit integer.
    colours = [parse_integer(channel.get("Color")) >> 8 & 0xFFFFFF for channel in channels]
    return tuple(find_channel_order([channel.get("Name", "") for channel in channels], colours))
