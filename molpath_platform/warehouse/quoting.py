"""Quote SQL identifiers and literals, for statements that cannot take bound parameters."""


def quote_identifier(name: str) -> str:
    """Return `name` as a quoted SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def quote_literal(text: object) -> str:
    """Return `str(text)` as a SQL string literal."""
    return "'" + str(text).replace("'", "''") + "'"


def escape_glob(path: object) -> str:
    """Escape glob characters in `path`, because DuckDB treats every file name as a pattern."""
    return "".join(f"[{character}]" if character in "[*?" else character for character in str(path))
