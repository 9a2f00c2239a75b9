"""False discovery rates for the families of tests among a table's rows."""

from collections import defaultdict
from collections.abc import Iterable

from molpath_platform.stats.association import adjust_p_values
from molpath_platform.warehouse.schema import Row


def set_q_values(rows: Iterable[Row], *family_columns: str) -> None:
    """Set `q` in each row, by the Benjamini-Hochberg procedure.

    Args:
        rows: The rows to modify. One without a `p` is not counted as a test.
        family_columns: The columns whose values are equal within a family of tests.
    """
    families = defaultdict(list)
    for row in rows:
        families[tuple(row.get(column) for column in family_columns)].append(row)
    for family in families.values():
        for row, q in zip(family, adjust_p_values([row.get("p") for row in family]), strict=True):
            row["q"] = q
