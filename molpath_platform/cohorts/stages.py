"""Recognise tumour stages and grades: the codes for "not assessed", and the groups I to IV."""

import re
from collections.abc import Iterable

_ROMAN_NUMERALS = {"1": "I", "2": "II", "3": "III", "4": "IV"}
_STAGE_PREFIX = r"(?:(?:ajcc|uicc|figo)[ _]?)?(?:y?[cp]?[ _]?(?:stage|stadium)|y?[cp])?[ _:.-]*"
_STAGE_PATTERN = re.compile(
    rf"{_STAGE_PREFIX}(?P<group>IV|I{{1,3}}|[0-4]|Tis)[ _-]?(?:is|[a-es]\d?i{{0,2}})?(?:,? NOS)?",
    re.IGNORECASE,
)
_UNSTAGED_PATTERN = re.compile(
    r"(?:stage|stadium|grade)[ _:.-]*(?:x|unknown|n/?a)|unknown[ _](?:stage|grade)"
    r"|un(?:staged|graded|stageable)|not[ _](?:staged|graded)|can ?not be assessed",
    re.IGNORECASE,
)
# A TNM category (pTX), grade (GX) or resection status (RX) that was not assessed.
_UNASSESSED_CODE_PATTERN = re.compile(r"[ycpr]{0,2}(?P<letter>[TNMGR])X", re.IGNORECASE)


def find_unstaged_values(texts: Iterable[str]) -> set[str]:
    """Return the values of a column that mean that the stage or grade was not assessed.

    `TX` and `X` have other meanings too, so they count only if most of the column's other values
    are codes of the same kind, such as `T2` or `IIA`.

    Args:
        texts: The column's values, without the missing ones.
    """
    distinct_texts = set(texts)
    unstaged_values = set(filter(_UNSTAGED_PATTERN.fullmatch, distinct_texts))
    candidates = distinct_texts - unstaged_values
    other_texts = [text for text in candidates if not text.upper().endswith("X")]
    for text in candidates:
        if match := _UNASSESSED_CODE_PATTERN.fullmatch(text):
            code_pattern = re.compile(rf"[ycpr]{{0,2}}{match['letter']}(\d|is|a).*", re.IGNORECASE)
        elif text.upper() == "X":
            code_pattern = _STAGE_PATTERN
        else:
            continue
        if 2 * sum(bool(code_pattern.fullmatch(other)) for other in other_texts) > len(other_texts):
            unstaged_values.add(text)
    return unstaged_values


def group_stage(text: str) -> str:
    """Return the main stage, `0` or `I` to `IV`, of a value such as `Stage IIIA` or `3a`.

    Args:
        text: A cell without surrounding whitespace. It is returned unchanged if it is not a stage.
    """
    match = _STAGE_PATTERN.fullmatch(text.removesuffix(".0"))
    if match is None:
        return text
    group = match["group"].upper()
    return "0" if group == "TIS" else _ROMAN_NUMERALS.get(group, group)
