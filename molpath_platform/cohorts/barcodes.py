"""Parse TCGA patient, sample and slide barcodes."""

import re
from dataclasses import dataclass

# R replaces the hyphens in column names with dots.
_BARCODE_PATTERN = re.compile(
    r"TCGA[-._](?P<site>[A-Z0-9]{2})[-._](?P<participant>[A-Z0-9]{4})(?![A-Z0-9])"
    r"(?:[-._](?P<sample>\d\d)[A-Z]?(?![A-Z0-9])(?:[-._]\d\d[-._](?P<slide>DX|TS|BS|MS))?)?",
    re.IGNORECASE,
)
_TISSUE_BY_SAMPLE_TYPE = {
    **dict.fromkeys((1, 3, 5, 9), "primary"),
    **dict.fromkeys((2, 4), "recurrence"),
    **dict.fromkeys((6, 7), "metastasis"),
    **dict.fromkeys(range(10, 20), "normal"),
}


@dataclass(frozen=True)
class Barcode:
    """The fields of a TCGA barcode."""

    patient_id: str
    site: str
    """The two-character tissue source site code."""
    tissue: str | None
    """`primary`, `recurrence`, `metastasis`, `normal` or `other`; None for a patient barcode."""
    preparation: str | None
    """`ffpe` or `frozen`; None for a patient or sample barcode."""


def parse_barcode(text: str) -> Barcode | None:
    """Parse the TCGA barcode at the start of `text`, or return None if there is none."""
    match = _BARCODE_PATTERN.match(text.upper())
    if match is None:
        return None
    tissue = None
    if match["sample"]:
        tissue = _TISSUE_BY_SAMPLE_TYPE.get(int(match["sample"]), "other")
    preparation = None
    if match["slide"]:
        preparation = "ffpe" if match["slide"] == "DX" else "frozen"
    patient_id = f"TCGA-{match['site']}-{match['participant']}"
    return Barcode(patient_id, match["site"], tissue, preparation)


def get_tissue_rank(sample_id: str | None) -> int:
    """Rank a sample by the tissue type in its barcode.

    Args:
        sample_id: A sample or slide id, which need not be a TCGA barcode.

    Returns:
        0 for a primary tumour or an unknown tissue, 1 for other tumours, 2 for normal tissue.
    """
    barcode = parse_barcode(sample_id or "")
    return rank_tissue(barcode.tissue if barcode else None)


def rank_tissue(tissue: str | None) -> int:
    """Rank a value of `Barcode.tissue` as `get_tissue_rank` does."""
    if tissue in (None, "primary"):
        return 0
    return 2 if tissue == "normal" else 1
