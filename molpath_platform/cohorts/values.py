"""Normalize table cells into missing values, numbers and class names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from molpath_platform.cohorts.stages import find_unstaged_values

# Appended to a cell such as `1,234` when its decimal mark cannot be determined.
AMBIGUOUS_NUMBER_SUFFIX = " (decimal or thousands?)"

_MISSING_PATTERN = re.compile(
    r"|n\.?/?a\.?|<na>|nan|nat|null|\\n|\.|\?+|'?--+|[–—]|unknown|missing"
    r"|#(n/a|na|nv|value!|ref!|div/0!|num!|name\?|null!)"
    r"|not[ _](available|applicable|reported|evaluated|allowed to collect)"
    r"|\[(not [a-z ]+|unknown|discrepancy|completed|pending)\]",
    re.IGNORECASE,
)
_PLAIN_NUMBER_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
# Numbers with thousands separators, by decimal mark.
_GROUPED_NUMBER_PATTERNS = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}([, '’]\d{3})+(\.\d+)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}([. '’]\d{3})+(,\d+)?"),
}
# Digit strings that a conversion to float would corrupt: leading zeros, or 16 digits or more.
_IDENTIFIER_PATTERN = re.compile(r"0\d+|\d{16,}")

type Cell = str | None


def normalize_text(text: str) -> str:
    """Convert `text` to Unicode NFC, remove zero-width spaces and collapse whitespace."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\u200b", "").split())


def normalize_key(text: str) -> str:
    """Return the comparison key of a header, id or class: `text` normalized and case-folded."""
    return normalize_text(text).casefold()


def is_missing(text: str) -> bool:
    """Return whether `text` is empty or a missing-value marker such as `NA` or `#N/A`."""
    return bool(_MISSING_PATTERN.fullmatch(text))


def parse_number(text: str, decimal_mark: str = ".") -> float | None:
    """Parse a number that may contain thousands separators.

    Args:
        text: The cell to parse.
        decimal_mark: `.` or `,`.

    Returns:
        The number, or None if `text` is not a number with this `decimal_mark`.
    """
    text = text.replace("\u2212", "-")
    if _GROUPED_NUMBER_PATTERNS[decimal_mark].fullmatch(text):
        text = re.sub(rf"[^\d+{decimal_mark}-]", "", text)
    elif decimal_mark == "," and "." in text:
        return None
    if decimal_mark == ",":
        text = text.replace(",", ".")
    return float(text) if _PLAIN_NUMBER_PATTERN.fullmatch(text) else None


def format_number(number: float) -> str:
    """Format `number` without loss, omitting the fractional part of an integer below 1e15."""
    if float(number).is_integer() and abs(number) < 1e15:
        return str(int(number))
    return repr(number)


def get_class_key(text: str) -> str:
    """Return the comparison key of the class name `text`.

    `LumA` and `luma` have the same key, as do `1` and `1.0`.
    """
    return format_number(float(text)) if is_plain_number(text) else normalize_key(text)


def is_plain_number(text: str) -> bool:
    """Return whether `text` is a float literal and not an identifier such as `007`."""
    return bool(_PLAIN_NUMBER_PATTERN.fullmatch(text)) and not _IDENTIFIER_PATTERN.fullmatch(text)


def find_decimal_mark(cells: Iterable[str], separator: str | None) -> str | None:
    """Infer a file's decimal mark from the cells that parse with exactly one mark.

    Args:
        cells: The file's cells, without surrounding whitespace.
        separator: The file's field separator, or None if it is not delimited text.

    Returns:
        `.` or `,` if those cells agree, and None if they conflict. If there is no such cell, `;`
        for a semicolon-separated file, in which `1.234` is ambiguous too, and otherwise None.
    """
    file_marks: set[str] = set()
    for text in cells:
        if "." in text or "," in text:
            valid_marks = [mark for mark in ".," if parse_number(text, mark) is not None]
            if len(valid_marks) == 1:
                file_marks.add(valid_marks[0])
    if len(file_marks) == 1:
        return file_marks.pop()
    if not file_marks and separator == ";":
        return ";"
    return None


def clean_column(cells: Sequence[str], file_decimal_mark: str | None) -> list[Cell]:
    """Normalize a column's text, missing values and numbers.

    Args:
        cells: The raw cells.
        file_decimal_mark: The result of `find_decimal_mark` for the whole file. It is used only
            if the column parses differently with each mark.

    Returns:
        One value per cell, None where missing. If all other cells are numbers, they are formatted
        by `format_number`, or end in `AMBIGUOUS_NUMBER_SUFFIX` if the mark cannot be determined.
    """
    text_by_cell: dict[str, Cell] = {cell: normalize_text(cell) for cell in set(cells)}
    # `-` is a missing value unless the column also contains scores such as `+` or `2+`.
    dash_is_value = any(text and "+" in text and len(text) < 5 for text in text_by_cell.values())
    for cell, text in text_by_cell.items():
        if is_missing(text or "") or (text == "-" and not dash_is_value):
            text_by_cell[cell] = None
    distinct_texts = {text for text in text_by_cell.values() if text}
    unstaged_texts = find_unstaged_values(distinct_texts)
    replacements: dict[str, Cell] = dict.fromkeys(unstaged_texts)
    replacements |= _normalize_numbers(distinct_texts - unstaged_texts, file_decimal_mark)
    return [replacements.get(text, text) if text else None for text in map(text_by_cell.get, cells)]


def find_canonical_spellings(cells: Iterable[Cell]) -> dict[str, str]:
    """Map each class key in `cells` to its most frequent spelling.

    Ties go to the spelling that sorts last.
    """
    counts = Counter(cell for cell in cells if cell is not None)
    rarest_first = sorted(counts, key=lambda text: (counts[text], text))
    return {get_class_key(text): text for text in rarest_first}


def _normalize_numbers(texts: set[str], file_decimal_mark: str | None) -> dict[str, str]:
    """Map `texts` to their replacements. The result is empty unless all of them are numbers."""
    numbers_by_mark = {}
    for mark in ".,":
        numbers = {}
        for text in texts:
            number = parse_number(text, mark)
            if number is None or _IDENTIFIER_PATTERN.fullmatch(text):
                break
            numbers[text] = format_number(number)
        else:
            numbers_by_mark[mark] = numbers
    if len(numbers_by_mark) < 2 or numbers_by_mark["."] == numbers_by_mark[","]:
        return next(iter(numbers_by_mark.values()), {})
    # Every value parses with both marks, as 1,234 and 1.234 do, and the results differ.
    if file_decimal_mark in numbers_by_mark:
        return numbers_by_mark[file_decimal_mark]
    if file_decimal_mark is None and not any("," in text for text in texts):
        return numbers_by_mark["."]
    return {text: text + AMBIGUOUS_NUMBER_SUFFIX for text in texts if "." in text or "," in text}
