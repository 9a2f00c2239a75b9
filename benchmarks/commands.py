"""Wall time of every command on the projects of `molpath demo` and `molpath demo --all`."""

import socket
import subprocess
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

from benchmarks.common import MOLPATH_EXECUTABLE, BenchmarkContext, TableRows, measure_command

_FULL_DEMO_METHODS = {
    "attention": "attention_mil",
    "transformer": "transformer_mil",
    "two_step": "transfer_cnn",
    "multiscale": "multiscale_svm",
    "mutations": "gated_cnn",
    "cms": "morphometric_subtypes",
    "response": "response_cascade",
}
"""The method of each study that exists only in `molpath demo --all`."""


def run_benchmark(context: BenchmarkContext) -> TableRows:
    """Yield the result table, with one row per command and one column per demo project."""
    yield ["Command", "100 slides, 1 study (s)", "371 slides, 9 studies (s)"]
    small_demo_s = _measure_commands(context.directory / "small", is_full_demo=False)
    full_demo_s = _measure_commands(context.directory / "all", is_full_demo=True)
    for name, duration_s in full_demo_s.items():
        small_demo_cell = f"{small_demo_s[name]:.1f}" if name in small_demo_s else ""
        yield [f"`{name}`", small_demo_cell, f"{duration_s:.1f}"]


def _build_commands(project_root: Path, *, is_full_demo: bool) -> dict[str, tuple[object, ...]]:
    """Return the arguments of each command by row name, in execution order."""
    output_directory = project_root.with_name(f"{project_root.name}-out")
    commands: dict[str, tuple[object, ...]] = {
        "demo": ("demo", "--all") if is_full_demo else ("demo",),
        "--help": ("--help",),
        "check": ("check",),
        "run": ("run",),
        "run --dry-run": ("run", "--dry-run"),
        "sql": ("sql", "FROM leaderboard"),
        "export query": (
            "export",
            "query",
            "FROM tile_predictions",
            output_directory / "tiles.csv",
        ),
        "export model": ("export", "model", "subtype", output_directory / "model"),
        "export scores": ("export", "scores", "subtype", output_directory),
        "export tissue": ("export", "tissue", output_directory),
        "export tiles": ("export", "tiles", output_directory, "--tiling", "224px_0p5mpp_macenko"),
        "prune": ("prune",),
    }
    method_by_study = {"subtype": "linear_probe"}
    if is_full_demo:
        options = ("--cohort", "mouse", "--tiling", "256px_0p5mpp_macenko_max64")
        commands["export nuclei"] = ("export", "nuclei", output_directory, *options)
        method_by_study |= _FULL_DEMO_METHODS
    slide = project_root / "clinic" / "slides" / "C001.svs"
    for study, method in method_by_study.items():
        commands[f"predict, {method}"] = ("predict", study, slide)
    return commands


def _measure_commands(project_root: Path, *, is_full_demo: bool) -> dict[str, float]:
    """Create a demo project and return the wall time of each command in seconds."""
    durations_s = {}
    for name, arguments in _build_commands(project_root, is_full_demo=is_full_demo).items():
        # `check` exits non-zero because one of the demo's genes has too few mutant patients.
        usage = measure_command(
            MOLPATH_EXECUTABLE, *arguments, "--project", project_root, allow_failure=name == "check"
        )
        durations_s[name] = usage.wall_time_s
    durations_s["ui, until it lists the assets"] = _measure_ui_startup(project_root)
    return durations_s


def _find_free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _measure_ui_startup(project_root: Path) -> float:
    """Return the seconds from starting `molpath ui` until its API lists the assets."""
    port = _find_free_port()
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/graphql",
        b'{"query": "{assetNodes {id}}"}',
        {"Content-Type": "application/json"},
    )
    command = [MOLPATH_EXECUTABLE, "ui", "--project", str(project_root), "--port", str(port)]
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urllib.request.urlopen(request) as response:
                    if b"warehouse" in response.read():
                        return time.perf_counter() - start_time
                time.sleep(0.1)
            raise RuntimeError(
                f"`molpath ui` exited with status {server.returncode} before listing the assets."
            )
        finally:
            server.terminate()
