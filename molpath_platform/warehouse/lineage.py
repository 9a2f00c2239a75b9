"""Extract the tables and columns that a query reads, with DuckDB's parser."""

import json
from collections.abc import Iterator
from functools import cache
from typing import Any

import duckdb


def extract_table_names(query: str) -> set[str]:
    """Return the lower-case names of the tables that the SELECT statement `query` reads."""
    return set(_walk_table_names(_parse_query(query), frozenset()))


def extract_column_names(query: str) -> set[str]:
    """Return the lower-case column references in the SELECT statement `query`."""
    return {
        ".".join(node["column_names"]).lower()
        for node in _walk_nodes(_parse_query(query))
        if node.get("class") == "COLUMN_REF"
    }


@cache
def _get_parser_connection() -> duckdb.DuckDBPyConnection:
    return duckdb.connect()


@cache
def _parse_query(query: str) -> Any:
    with _get_parser_connection().cursor() as cursor:
        tree = json.loads(cursor.execute("SELECT json_serialize_sql(?)", [query]).fetchall()[0][0])
    if tree["error"] and tree["error_type"] == "parser":
        raise duckdb.ParserException(tree["error_message"])
    if tree["error"] or len(tree["statements"]) != 1:
        raise duckdb.ParserException("it must be one SELECT statement (a PIVOT needs its IN list)")
    return tree["statements"][0]


def _list_children(node: Any) -> list[Any]:
    if isinstance(node, dict):
        return list(node.values())
    return node if isinstance(node, list) else []


def _walk_nodes(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict):
        yield node
    for child in _list_children(node):
        yield from _walk_nodes(child)


def _walk_table_names(node: Any, cte_names: frozenset[str]) -> Iterator[str]:
    """Yield the table names under `node`, except those that the in-scope `cte_names` shadow."""
    if isinstance(node, dict):
        if node.get("type") == "BASE_TABLE":
            if node["schema_name"] or node["table_name"].lower() not in cte_names:
                yield node["table_name"].lower()
            return
        if "cte_name" in node:
            cte_names |= {node["cte_name"].lower()}
        for entry in node.get("cte_map", {}).get("map", ()):
            yield from _walk_table_names(entry["value"], cte_names)
            cte_names |= {entry["key"].lower()}
        node = {key: value for key, value in node.items() if key != "cte_map"}
    for child in _list_children(node):
        yield from _walk_table_names(child, cte_names)
