"""Write simulated files in the layout of a download from the GDC."""

import uuid

from molpath_platform_tests.cohorts.helpers import save_table

NULL = "'--"
STAR_HEADER = ["gene_id", "gene_name", "gene_type", "unstranded", "stranded_first"]
STAR_HEADER += ["stranded_second", "tpm_unstranded", "fpkm_unstranded", "fpkm_uq_unstranded"]
GENES = [
    ("ENSG00000141510.18", "TP53"),
    ("ENSG00000182378.15", "PLCXD1"),
    ("ENSG00000182378.15_PAR_Y", "PLCXD1"),
    ("ENSG00000091831.24", "ESR1"),
]
MAF_HEADER = ["Hugo_Symbol", "Variant_Classification", "Tumor_Sample_Barcode"]
MAF_HEADER += ["Matched_Norm_Sample_Barcode", "Mutation_Status", "GDC_FILTER"]
_SHEET_HEADER = ["File ID", "File Name", "Data Type", "Case ID", "Sample ID"]
_SHEET_HEADER += ["Tissue Type", "Tumor Descriptor"]
_TYPES = {
    "primary": ("Tumor", "Primary"),
    "metastasis": ("Tumor", "Metastatic"),
    "normal": ("Normal", "Not Applicable"),
}


class GdcDownload:
    """Writes files to `directory`, each in a directory that is named by its file id."""

    def __init__(self, directory, form="original"):
        self.directory = directory
        self.form = form
        self.sheet_rows = []

    def reserve_path(self, name_template, data_type, case_id, tissue_by_sample):
        """Add a file to the sample sheet, and return its path. `{}` in its name is a UUID."""
        file_id = str(uuid.uuid5(uuid.NAMESPACE_URL, str(len(self.sheet_rows))))
        name = name_template.format(uuid.uuid5(uuid.NAMESPACE_URL, file_id))
        samples = [(case_id, name, *_TYPES[tissue]) for name, tissue in tissue_by_sample.items()]
        self.sheet_rows.append(
            [file_id, name, data_type, *map(", ".join, zip(*samples, strict=True))]
        )
        (self.directory / file_id).mkdir(parents=True)
        return self.directory / file_id / name

    def add_star_file(self, case_id, sample_id, counts, tissue="primary", genes=GENES):
        """Each gene's TPM is an eighth of its count."""
        name = "{}.rna_seq.augmented_star_gene_counts.tsv"
        path = self.reserve_path(
            name, "Gene Expression Quantification", case_id, {sample_id: tissue}
        )
        rows = [["# gene-model: GENCODE v36"], STAR_HEADER]
        rows += ([name, "", "", 99, 99, 99, "", "", ""] for name in ("N_unmapped", "N_noFeature"))
        for gene, count in zip(genes, counts, strict=True):
            rows.append([*gene, "protein_coding", count, count // 2, 1, count / 8, 0.5, 0.25])
        return save_table(path, rows, self.form)

    def add_maf(self, case_id, sample_id, genes, tissue="primary"):
        samples = [(sample_id, tissue), (f"{case_id}-10A", "normal")]
        if len(self.sheet_rows) % 2:
            samples.reverse()
        name = "{}.wxs.aliquot_ensemble_masked.maf.gz"
        path = self.reserve_path(name, "Masked Somatic Mutation", case_id, dict(samples))
        rows = [["#version gdc-1.0.0"], ["#contigs chr1,chr2,chr3"], MAF_HEADER]
        aliquot_ids = (f"{sample_id}-11D-A000-09", f"{case_id}-10A-01D-A000-09")
        rows += ([gene, "Missense_Mutation", *aliquot_ids, "Somatic", ""] for gene in genes)
        return save_table(path, rows, self.form)

    def save_sample_sheet(self, directory=None):
        path = (directory or self.directory) / "gdc_sample_sheet.2025-05-22.tsv"
        return save_table(path, [_SHEET_HEADER, *self.sheet_rows], self.form)


def save_clinical_tables(directory, outcome_by_case, form="original"):
    """Write clinical.tsv and follow_up.tsv from each case's (days, has died, other columns)."""
    key_names = ["cases.case_id", "cases.submitter_id"]
    other_names = list(next(iter(outcome_by_case.values()))[2])
    names = ["demographic.days_to_death", "demographic.vital_status"]
    names += ["diagnoses.days_to_last_follow_up", "treatments.treatment_type", *other_names]
    clinical = [key_names + names]
    follow_up = [[*key_names, "follow_ups.days_to_follow_up", "follow_ups.submitter_id"]]
    for case_id, (days, has_died, columns) in outcome_by_case.items():
        key = [str(uuid.uuid5(uuid.NAMESPACE_URL, case_id)), case_id]
        status = [days, "Dead"] if has_died else [NULL, "Alive"]
        clinical += ([*key, *status, NULL, name, *columns.values()] for name in ("Drug", "Surgery"))
        visits = (days // 3, days - 5 * has_died, NULL, 9)
        follow_up += ([*key, day, f"{case_id}_visit{n}"] for n, day in enumerate(visits))
    return [
        save_table(directory / "clinical.tsv", clinical, form),
        save_table(directory / "follow_up.tsv", follow_up, form),
    ]
