"""Explain why ids of two sources that probably name the same patients do not match."""

import re
from collections.abc import Callable, Collection, Iterable

_SCIENTIFIC_PATTERN = re.compile(r"\d([.,]\d+)?E\+\d+", re.IGNORECASE)
# Each function removes one kind of difference.
_NORMALIZERS: dict[str, Callable[[str], str]] = {
    "by the `.0` that a program appends when it stores ids as numbers. Save the ids as text": (
        lambda text: re.sub(r"(?<=\d)[.,]0+$", "", text)
    ),
    "in leading zeros, which a spreadsheet may have dropped. Save the ids as text": (
        lambda text: re.sub(r"(?<!\d)0+(?=\d)", "", re.sub(r"(?<=\d)[.,]0+$", "", text))
    ),
    "in punctuation or spaces. Write them in one way": lambda text: re.sub(r"[\W_]+", "", text),
    "by the `X` that R adds to column names. Write the file with `check.names = FALSE`": (
        lambda text: re.sub(r"[\W_]+", "", re.sub(r"^x(?=\d)", "", text))
    ),
}


def describe_id_difference(unmatched_ids: Iterable[str], known_ids: Collection[str]) -> str | None:
    """Describe how most of `unmatched_ids` that resemble one of `known_ids` differ from it.

    Returns:
        Sentences with an example and the fix, or None if no id resembles another.
    """
    distinct_ids = list(dict.fromkeys(unmatched_ids))
    if not distinct_ids:
        return None
    pairs_by_difference = {}
    for difference, normalize in _NORMALIZERS.items():
        known_by_key = {normalize(known_id.casefold()): known_id for known_id in known_ids}
        pairs = ((text, known_by_key.get(normalize(text.casefold()))) for text in distinct_ids)
        pairs_by_difference[difference] = [pair for pair in pairs if pair[1]]
    difference, similar_pairs = max(pairs_by_difference.items(), key=lambda item: len(item[1]))
    if similar_pairs:
        unmatched_id, known_id = similar_pairs[0]
        return (
            f"{len(similar_pairs):,} id(s), such as {unmatched_id} and {known_id}, differ "
            f"{difference}."
        )
    if example := next(filter(_SCIENTIFIC_PATTERN.fullmatch, [*distinct_ids, *known_ids]), None):
        return f"A spreadsheet has rounded ids such as {example}. Save the original ids as text."
    return None
