"""The planner, runner, store, cache, workers and locks. Nothing here knows pathology."""
