"""The build hook that adds OpenSeadragon, pinned in `package-lock.json`, to the viewer's page."""

import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_VENDOR_DIRECTORY = "molpath_platform/viewer/frontend/vendor"
_TIMEOUT_S = 120


def _install_vendor_files(root: Path) -> None:
    """Run `npm ci` in a temporary directory, which leaves a checkout's `node_modules` intact."""
    with tempfile.TemporaryDirectory() as directory:
        for name in ("package.json", "package-lock.json"):
            shutil.copy(root / name, directory)
        for command in (
            ["npm", "ci", "--omit=dev", "--ignore-scripts", "--no-audit", "--no-fund"],
            ["node", str(root / "scripts/copy_vendor_files.js")],
        ):
            subprocess.run(command, cwd=directory, check=True, timeout=_TIMEOUT_S)


class VendorHook(BuildHookInterface):
    """Serves wheels, sdists and editable installs."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        build_data["artifacts"].append(f"/{_VENDOR_DIRECTORY}/")
        is_sdist = (root / "PKG-INFO").exists()
        if is_sdist and (root / _VENDOR_DIRECTORY).exists():
            return
        try:
            _install_vendor_files(root)
        except (OSError, subprocess.SubprocessError) as error:
            # Only the viewer needs these files, and `molpath view` reports their absence.
            self.app.display_warning(
                f"OpenSeadragon was not installed: {error}. "
                "`molpath view` requires a build with Node.js 26 and access to an npm registry."
            )
