"""Slide discovery and the grouping of multi-file formats."""

import shutil

from molpath_platform.slides.discovery import find_slides
from molpath_platform_tests.helpers.data import require_data_file


def test_only_slides_are_found_with_their_companions(tmp_path):
    slide_names = ["a.SVS", "nested/twice/b.1.ome.tiff", "c.mrxs", "d.png", "e.vms"]
    other_names = [
        "c/Slidedat.ini",
        "c/Data0000.dat",
        "._a.SVS",
        "f.svs.partial",
        "g.svs.crdownload",
        ".h.svs",
        "a.jpg",
        "d_label.png",
        "macro.jpg",
        "__MACOSX/a.svs",
        "e_0.jpg",
        "notes.txt",
    ]
    for name in slide_names + other_names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("ImageFile=e_0.jpg")
    (tmp_path / "nested" / "loop").symlink_to(tmp_path)
    companion_counts = {slide.slide_id: len(slide.companions) for slide in find_slides(tmp_path)}
    assert companion_counts == {"a": 0, "b.1": 0, "c": 2, "d": 0, "e": 1}


def test_dicom_series_is_one_slide(tmp_path):
    (tmp_path / "case1").mkdir()
    for name in ("0.dcm", "1.dcm"):
        shutil.copy(
            require_data_file("slides/dicom_camelyon_jpeg/camelyon_jpeg.dcm"),
            tmp_path / "case1" / name,
        )
    (slide,) = find_slides(tmp_path)
    assert slide.slide_id == "case1"
    assert len(slide.paths) == 2
