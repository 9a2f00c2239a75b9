"""Characters in `molpath.yaml` that only look like its syntax."""

import pytest

from molpath_platform.config.loading import check_input_paths, read_config
from molpath_platform.errors import ConfigError

CONFIG = (
    "cohorts:  # a\u00a0comment\n  main:\n    clinical: p.csv\n    time_unit: days\n    mpp: 1\n"
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (": days", ":\u00a0days", r"line 4: Character 15 is a no-break space \(U\+00A0\)"),
        ("    time_unit", "\u00a0\u00a0\u00a0\u00a0time_unit", "line 4: Character 1 is a no-break"),
        ("days", "days\u200b", "line 4: .* zero width space"),
        (": days", "\uff1adays", "line 4: .* fullwidth colon"),
    ],
)
def test_error_names_the_character_and_its_line(tmp_path, encoding, old, new, message):
    (tmp_path / "molpath.yaml").write_text(CONFIG.replace(old, new), encoding)
    with pytest.raises(ConfigError, match=message) as error_info:
        read_config(tmp_path)
    assert "line 1" not in str(error_info.value)


def test_missing_path_names_the_character(tmp_path):
    (tmp_path / "p.csv").touch()
    (tmp_path / "molpath.yaml").write_text(CONFIG.replace("p.csv", "p.csv\u00a0"))
    (message,) = check_input_paths(read_config(tmp_path))
    assert "no-break space" in message
