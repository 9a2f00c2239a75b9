"""Rejection of unusable slide files, and their failure codes."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from molpath_platform.errors import SlideError, SlideFailureCode
from molpath_platform.slides.probe import probe_slide


def test_oversized_image_is_rejected_before_decoding(tmp_path):
    Image.new("1", (20_000, 20_000)).save(tmp_path / "large.png")
    with pytest.raises(SlideError, match="400 megapixels; the limit is 120") as error:
        probe_slide(tmp_path / "large.png")
    assert error.value.code is SlideFailureCode.TOO_LARGE


def test_unusable_files_have_failure_codes(tmp_path):
    for name in ("empty.svs", "kfbio.kfb", "empty.mrxs"):
        (tmp_path / name).touch()
    Image.new("L", (64, 64), 128).save(tmp_path / "grey.png")
    Image.new("RGB", (64, 64), (90, 0, 0)).save(tmp_path / "dark_field.png")
    tifffile.imwrite(tmp_path / "float.tif", np.ones((64, 64, 3), np.float32), photometric="rgb")
    expected_codes = {
        "missing.svs": SlideFailureCode.INACCESSIBLE,
        "empty.svs": SlideFailureCode.UNREADABLE,
        "kfbio.kfb": SlideFailureCode.UNSUPPORTED_FORMAT,
        "empty.mrxs": SlideFailureCode.UNSUPPORTED_FORMAT,
        "float.tif": SlideFailureCode.UNSUPPORTED_FORMAT,
        "grey.png": SlideFailureCode.NOT_BRIGHTFIELD,
        "dark_field.png": SlideFailureCode.NOT_BRIGHTFIELD,
    }
    for name, expected_code in expected_codes.items():
        with pytest.raises(SlideError) as error:
            probe_slide(tmp_path / name)
        assert error.value.code is expected_code, name
