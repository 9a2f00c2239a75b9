"""Peak memory of `molpath run` from a slide to its embeddings."""

from benchmarks.common import MOLPATH_EXECUTABLE, BenchmarkContext, TableRows, measure_command


def run_benchmark(context: BenchmarkContext) -> TableRows:
    """Yield the result table for two slides whose areas differ by a factor of ten."""
    yield ["Slide (px)", "Wall time (s)", "Largest process (MB)"]
    for width_px, height_px in ((25_000, 20_000), (80_000, 62_500)):
        slide = context.simulate_slide(f"{width_px}px", 0.25, (width_px, height_px))
        encoder = context.create_tiny_encoder()
        project_root = context.create_project(f"memory{width_px}", [slide], encoder=encoder)
        usage = measure_command(MOLPATH_EXECUTABLE, "run", "--project", project_root)
        slide.unlink()
        yield [
            f"{width_px:,} x {height_px:,}",
            f"{usage.wall_time_s:.0f}",
            f"{usage.peak_memory_mb:.0f}",
        ]
