"""The limits, errors and unit conversions that all readers share."""

import math

from molpath_platform.errors import SlideError, SlideFailureCode

MAX_UNTILED_PX = 120_000_000
_MIN_TAG_MPP = 0.1
_MAX_TAG_MPP = 4.0
_CONVERSION_HINT = (
    "Convert it to a tiled RGB pyramid (`vips tiffsave --tile --pyramid`, or QuPath)."
)
_MICRONS_PER_UNIT = {
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-3),
    # ImageJ escapes the micro sign. The second spelling has the Greek letter.
    **dict.fromkeys(("µm", "μm", "um", r"\u00b5m", "micron", "micrometer", "micrometre"), 1.0),
    **dict.fromkeys(("mm", "millimeter", "millimetre"), 1e3),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 1e4),
    **dict.fromkeys(("m", "meter", "metre"), 1e6),
    **dict.fromkeys(("in", "inch"), 25_400.0),
}


def build_not_brightfield_error(cause: str) -> SlideError:
    """Build the error for an image that is not a brightfield colour scan.

    Args:
        cause: A lower-case clause that describes the image.
    """
    return SlideError(
        f"Not H&E: {cause}. Only brightfield colour scans are supported.",
        SlideFailureCode.NOT_BRIGHTFIELD,
    )


def build_unsupported_error(cause: str) -> SlideError:
    """Build the error for a valid file that no reader supports. `cause` is a sentence."""
    return SlideError(f"{cause}. {_CONVERSION_HINT}", SlideFailureCode.UNSUPPORTED_FORMAT)


def build_truncation_error() -> SlideError:
    """Build the error for a file that ends before its pixel data does."""
    return SlideError(
        "The file is truncated, for example by an interrupted download. Copy it again.",
        SlideFailureCode.UNREADABLE,
    )


def check_untiled_size(pixel_count: int) -> None:
    """Raise `SlideError` if `pixel_count` pixels are too many to be decoded at once."""
    if pixel_count > MAX_UNTILED_PX:
        raise SlideError(
            f"Too large for an untiled image ({pixel_count / 1e6:,.0f} megapixels; the limit is "
            f"{MAX_UNTILED_PX / 1e6:,.0f}). {_CONVERSION_HINT}",
            SlideFailureCode.TOO_LARGE,
        )


def parse_positive_float(text: object) -> float | None:
    """Parse a finite positive number with a decimal point or comma, or else return None."""
    try:
        value = float(str(text).replace(",", "."))
    except ValueError:
        return None
    return value if 0 < value < math.inf else None


def parse_integer(text: object, base: int = 10) -> int:
    """Parse an optional field of metadata, or return 0 if it is absent or malformed."""
    try:
        return int(str(text), base)
    except ValueError:
        return 0


def convert_to_microns(length: object, unit: object) -> float | None:
    """Convert `length` in `unit`, or return None if either is absent or invalid."""
    value = parse_positive_float(length)
    microns_per_unit = _MICRONS_PER_UNIT.get(str(unit).strip().lower().removesuffix("s"))
    return value * microns_per_unit if value and microns_per_unit else None


def discard_placeholder_mpp(
    mpp: float | None, mpp_y: float | None
) -> tuple[float | None, float | None]:
    """Discard a pixel size of exactly 1 by 1 µm, which some formats give an uncalibrated image."""
    is_placeholder = all(math.isclose(size or 0, 1) for size in (mpp, mpp_y))
    return (None, None) if is_placeholder else (mpp, mpp_y)


def filter_tag_mpp(mpp: float | None) -> float | None:
    """Discard an implausible `mpp`: most TIFF resolution tags hold a screen or printer DPI."""
    return mpp if mpp and _MIN_TAG_MPP <= mpp <= _MAX_TAG_MPP else None
