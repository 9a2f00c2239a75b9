"""Time and peak memory of storing every nucleus of a slide in the warehouse."""

from benchmarks.common import MOLPATH_EXECUTABLE, BenchmarkContext, TableRows, measure_command
from molpath_platform import connect


def run_benchmark(context: BenchmarkContext) -> TableRows:
    """Yield the result table for two slides whose areas differ by a factor of ten."""
    yield ["40x slide (px)", "Nuclei", "Wall time (s)", "Largest process (MB)"]
    for width_px, height_px in ((12_500, 10_000), (40_000, 31_250)):
        slide = context.simulate_slide(f"nuclei{width_px}px", 0.25, (width_px, height_px))
        settings = {"cohorts": "all", "per_slide": "all"}
        project_root = context.create_project(f"nuclei{width_px}", [slide], nuclei=settings)
        usage = measure_command(MOLPATH_EXECUTABLE, "run", "--project", project_root)
        ((nucleus_count,),) = connect(project_root).sql("SELECT count(*) FROM nuclei").fetchall()
        yield [
            f"{width_px:,} x {height_px:,}",
            f"{nucleus_count:,}",
            f"{usage.wall_time_s:.0f}",
            f"{usage.peak_memory_mb:.0f}",
        ]
