"""Run the benchmarks and print each result as a Markdown table."""

import platform
import tempfile
from importlib import import_module
from pathlib import Path

import click

from benchmarks.common import BenchmarkContext
from molpath_platform.devices import count_usable_cores, list_accelerators

BENCHMARK_NAMES = (
    "pixels",
    "embedding",
    "memory",
    "scale",
    "sensors",
    "warehouse",
    "arrival",
    "comparisons",
    "estimate",
    "gdc",
    "bootstrap",
    "training",
    "nuclei",
    "all_nuclei",
    "commands",
    "reports",
    "early",
    "viewer",
    "viewer_page",
    "gpu",
)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(BENCHMARK_NAMES))
@click.option(
    "--slide",
    type=click.Path(exists=True, path_type=Path),
    help="A 40x slide to use instead of a simulated one.",
)
@click.option(
    "--peers/--no-peers",
    default=True,
    help="Install and time TIAToolbox, LazySlide and torchstain.",
)
def main(names: tuple[str, ...], slide: Path | None, peers: bool) -> None:
    """Run the benchmarks in NAMES (default: all) against peer libraries."""
    print(
        f"{platform.machine()}, {count_usable_cores()} cores, accelerators: "
        f"{', '.join(list_accelerators()) or 'none'}"
    )
    user_slide = slide.resolve() if slide else None
    with tempfile.TemporaryDirectory() as directory:
        context = BenchmarkContext(Path(directory), user_slide, include_peers=peers)
        for name in names or BENCHMARK_NAMES:
            header, *rows = import_module(f"benchmarks.{name}").run_benchmark(context)
            print(f"\n## {name}\n")
            for row in (header, ["---"] * len(header), *rows):
                print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    main()
