"""Tests of the table store."""

from molpath_platform.engine.store import Store
from molpath_platform.warehouse.schema import Table


def test_file_is_kept_if_it_only_lacks_null_columns(tmp_path):
    old_store = Store(tmp_path, {"t": Table("", "a INTEGER A.")})
    store = Store(tmp_path, {"t": Table("", "a INTEGER A.\nb VARCHAR B.")})
    old_file, _ = old_store.put_table("t", [{"a": 1}])
    assert store.put_table("t", [{"a": 1}], old_file) == (old_file, 1)
    for rows in ([{"a": 2}], [{"a": 1, "b": "new"}], []):
        assert store.put_table("t", rows, old_file) == store.put_table("t", rows)
