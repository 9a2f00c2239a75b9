"""File formats, encodings and layouts of clinical tables."""

import gzip
import random

import polars as pl
import pytest
import xlsxwriter

from molpath_platform.cohorts.spreadsheets import MAX_TABLE_BYTES, read_bytes, read_text
from molpath_platform.errors import InputError
from molpath_platform_tests.cohorts.helpers import CSV_NAME, parse_patients, read_patients

HEADER = ["patient_id", "subtype", "size_cm", "town"]
DATA_ROWS = [
    ["007", "LumA", "1.5", "Zürich"],
    ["1.10", "Basal", "2.25", "Genève"],
    ["1.1", "LumA", "", "Köln"],
    ["A.b-3", "", "10", "Köln"],
]
ROWS = [HEADER, *DATA_ROWS]
EXPECTED_ROWS = [
    ("007", "LumA", 1.5, "Zürich"),
    ("1.1", "LumA", None, "Köln"),
    ("1.10", "Basal", 2.25, "Genève"),
    ("A.b-3", None, 10.0, "Köln"),
]


def format_csv(rows=ROWS, separator=",", line_ending="\n"):
    return "".join(separator.join(row) + line_ending for row in rows)


CSV = format_csv()
SEMICOLON_CSV = format_csv(separator=";")
CSV_VARIANTS = {
    "plain": CSV,
    "cp1252": format_csv(line_ending="\r\n").encode("cp1252"),
    "byte_order_mark": CSV.encode("utf-8-sig"),
    "utf16_tabs": format_csv(separator="\t", line_ending="\r\n").encode("utf-16"),
    "carriage_returns": format_csv(line_ending="\r"),
    "semicolons_decimal_commas": SEMICOLON_CSV.replace("1.5", "1,5").replace("2.25", "2,25"),
    "quoted_decimal_commas": CSV.replace("1.5", '"1,5"').replace("2.25", '"2,25"'),
    "separator_directive": "sep=;\n" + SEMICOLON_CSV,
    "pipes": format_csv(separator="|"),
    "title_rows": "Breast study, 2024\nExported by pathology\n\n" + CSV,
    "padded_title_rows": "Breast study,,,\n,,,\n" + CSV,
    "comments": "#Patient,Subtype,Size,Town\n#STRING,STRING,NUMBER,STRING\n" + CSV + "# end\n",
    "summary_row": CSV + "Total:,,13.75,\n",
    "empty_rows": format_csv(line_ending="\n,,,\n\n"),
    "empty_columns": format_csv([["", *row, "", ""] for row in ROWS]),
    "whitespace": format_csv([[f" {cell}\u00a0" for cell in row] for row in ROWS]),
    "header_case_and_stray_tab": (
        CSV.replace("patient_id", "Patient ID").replace("007,LumA", "007,LumA\t")
    ),
    "missing_markers": CSV.replace(",,Köln", ",#N/A,Köln").replace("3,,", "3,[Not Available],"),
    "duplicate_rows_and_header": CSV + CSV,
    "r_row_names": format_csv(
        [HEADER, *([str(index), *row] for index, row in enumerate(DATA_ROWS))]
    ),
    "label_row": format_csv([HEADER, ["Patient ID", "PAM50", "Size (cm)", "Town"], *DATA_ROWS]),
    "biotab_headers": format_csv(
        [
            HEADER,
            ["barcode", "pam50", "", "city"],
            ["CDE_ID:2003301", *["CDE_ID:"] * 3],
            *DATA_ROWS,
        ],
        "\t",
    ),
    "gzip": gzip.compress(CSV.encode()),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_gives_same_rows(tmp_path, variant):
    patients = parse_patients(tmp_path, CSV_VARIANTS[variant])
    assert patients.frame.drop("site").rows() == EXPECTED_ROWS


def test_workbook_gives_same_rows_as_csv(tmp_path):
    path = tmp_path / "clinical.xlsx"
    with xlsxwriter.Workbook(path) as workbook:
        workbook.add_worksheet("Read me").write(0, 0, "Notes on this export")
        worksheet = workbook.add_worksheet("Data")
        worksheet.write(0, 1, "Breast study")
        worksheet.write_row(2, 1, HEADER)
        for row_index, (patient_id, subtype, size_cm, town) in enumerate(DATA_ROWS, 3):
            size_cell = float(size_cm) if size_cm else ""
            worksheet.write_row(row_index, 1, [patient_id, subtype, size_cell, town])
    assert read_patients(path).frame.drop("site").rows() == EXPECTED_ROWS


def test_parquet_gives_same_rows_as_csv(tmp_path):
    path = tmp_path / "clinical.parquet"
    pl.DataFrame(EXPECTED_ROWS, HEADER, orient="row").write_parquet(path)
    assert read_patients(path).frame.drop("site").rows() == EXPECTED_ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,t,e\na,5,1\nb,7,0\nc,7,0,0\n", "line 4: 4 cells"),
        ('id,t,e\na,"5,1\nb,7,0\n', "line 2: a quotation mark"),
        ("", "is empty"),
        (b"\x00\x01\x02\x81\x00", "not text"),
    ],
)
def test_malformed_file_raises_error_with_file_name(tmp_path, content, message):
    with pytest.raises(InputError, match=message) as error_info:
        parse_patients(tmp_path, content)
    assert CSV_NAME in str(error_info.value)


def test_oversized_file_is_rejected_before_reading(tmp_path):
    path = tmp_path / CSV_NAME
    with path.open("wb") as file:
        file.truncate(100 * MAX_TABLE_BYTES)
    with pytest.raises(InputError, match="limit is 200 MB"):
        read_patients(path)


def test_truncated_gzip_is_not_called_too_large(tmp_path):
    content = gzip.compress(random.Random(0).randbytes(2_200_000), 1)
    path = tmp_path / "clinical.tsv.gz"
    path.write_bytes(content[:2_100_000] + b"\xff" * 4)
    with pytest.raises(InputError, match="is truncated"):
        read_patients(path)
    path.write_bytes(gzip.compress(bytes(3_000_000), 1))
    with pytest.raises(InputError, match="limit is 1 MB"):
        read_bytes(path, 1_000_000)


def test_valid_utf8_is_never_read_as_windows_1252(tmp_path):
    # By its letter frequencies alone, this text would be Windows-1252.
    text = (
        "#sequenced_samples: A B C D\nHugo_Symbol\tVariant_Classification\tTumor_Sample_Barcode\t"
        "Matched_Norm_Sample_Barcode\tMutation_Status\tGDC_FILTER\n"
        "凹稠赶祭\tMissense_Mutation\tA\tN\tSomatic\tx\nKRAS\tMissense_Mutation\tB\tN\tGermline\t\n"
        "KRAS\tSplice_Site\tC\tN\tSomatic\t\n"
    )
    (tmp_path / "a.maf").write_text(text, "utf-8")
    assert read_text(tmp_path / "a.maf", MAX_TABLE_BYTES) == text
