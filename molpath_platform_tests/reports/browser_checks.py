"""Assertions on how a report looks on a laptop, on a phone and on paper."""

import unicodedata

import pypdfium2

A4_CONTENT_WIDTH_PX = 703
_LIST_OVERFLOWING_TEXTS = """() => [...document.querySelectorAll("th, td, img, p, li")]
    .filter(element => element.checkVisibility())
    .filter(element => element.getBoundingClientRect().right > innerWidth + 1
        || element.scrollWidth > element.clientWidth + 2)
    .map(element => element.textContent || element.alt)"""
_LIST_HEADINGS_AND_FIRST_ROWS = """() => [...document.querySelectorAll(
    "th, tbody tr:first-child td")].map(cell => cell.textContent)"""
_LIST_UNLABELLED_CELLS = """() => [...document.querySelectorAll(".stacked td + td:not(:empty)")]
    .filter(cell => !cell.dataset.label).map(cell => cell.textContent)"""


def normalize_text(text):
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", text)))


def read_first_screen(page, path):
    """Open the report at `path` at 1280x800, and return its summary, which must fit."""
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto(path.as_uri())
    assert page.evaluate(_LIST_OVERFLOWING_TEXTS) == []
    summary = page.locator(".summary > div")
    box = summary.bounding_box()
    assert box["y"] + box["height"] <= 800
    return summary.inner_text()


def assert_fits_phone(page):
    """Assert that the open page, with every section expanded, hides nothing at a width of 390."""
    page.set_viewport_size({"width": 390, "height": 844})
    page.evaluate("document.querySelectorAll('details').forEach(element => element.open = true)")
    assert page.evaluate(_LIST_OVERFLOWING_TEXTS) == []
    assert page.evaluate(_LIST_UNLABELLED_CELLS) == []


def assert_prints_every_column(page):
    """Assert that the open page's PDF has each table's headings and first row, within A4."""
    page.set_viewport_size({"width": A4_CONTENT_WIDTH_PX, "height": 1000})
    page.emulate_media(media="print")
    assert page.evaluate(_LIST_OVERFLOWING_TEXTS) == []
    expected_texts = page.evaluate(_LIST_HEADINGS_AND_FIRST_ROWS)
    document = pypdfium2.PdfDocument(page.pdf(format="A4"))
    page.emulate_media(media="screen")
    printed_text = normalize_text(
        "".join(sheet.get_textpage().get_text_bounded() for sheet in document)
    )
    assert expected_texts
    assert [text for text in expected_texts if normalize_text(text) not in printed_text] == []


def assert_reports_fit(page, report_directory):
    """Apply every check to each page in `report_directory`."""
    paths = sorted(report_directory.glob("*.html"))
    assert paths
    for path in paths:
        first_screen = read_first_screen(page, path)
        assert path.stem == "index" or "Shift" in first_screen
        assert_prints_every_column(page)
        assert_fits_phone(page)
