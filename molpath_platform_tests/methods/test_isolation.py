"""Only `methods/` and `demo/` know a particular method."""

import re

from molpath_platform.config.studies import Study
from molpath_platform.methods.registry import METHODS, is_builtin_method
from molpath_platform_tests.helpers.data import REPOSITORY_ROOT

PACKAGE_DIRECTORY = REPOSITORY_ROOT / "molpath_platform"


def test_no_other_package_names_a_method_its_class_or_its_tables():
    names = set()
    for name, method in METHODS.items():
        if is_builtin_method(name):
            names |= {name, type(method).__name__, *method.tables, *method.patient_tables}
    # The default of `method` is part of the config, and these tables' names are also plain words.
    names -= {Study.model_fields["method"].default, "biomarkers", "heterogeneity"}
    pattern = re.compile(rf"\b({'|'.join(names)})\b")
    mentions = {
        str(path.relative_to(PACKAGE_DIRECTORY)): matches
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        if path.relative_to(PACKAGE_DIRECTORY).parts[0] not in ("methods", "demo")
        and (matches := pattern.findall(path.read_text()))
    }
    assert mentions == {}
