"""Short, model-selected lists of standard human marker genes that need no GMT file."""

MARKER_SETS = {
    "immune": [
        *("PTPRC", "CD53", "LAPTM5", "CORO1A", "LCP1", "LCP2", "ITGB2", "CD37", "CD48", "CD52"),
        *("IL2RG", "IL10RA", "TYROBP", "FCER1G", "CD74", "NCKAP1L", "DOCK2", "CD79A", "NKG7"),
    ],
    "t_cell": [
        *("CD2", "CD3D", "CD3E", "CD3G", "CD247", "CD5", "CD6", "CD28", "CD8A", "LCK", "ZAP70"),
        *("ITK", "TRAT1", "SH2D1A"),
    ],
    "stromal": [
        *("COL1A1", "COL1A2", "COL3A1", "COL5A1", "COL5A2", "COL6A3", "DCN", "LUM", "FAP"),
        *("PDGFRA", "PDGFRB", "POSTN", "SPARC", "THY1", "VCAN", "FBN1"),
    ],
}
