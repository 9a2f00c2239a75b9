"""What a worker does to one slide. Nothing here imports Dagster, DuckDB or Polars."""
