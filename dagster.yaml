# Dagster's own settings. Results never depend on its storage, which holds only the run log.
storage:
  custom:
    module: molpath_platform.defs.instance
    class: ProjectStorage
run_coordinator:
  module: dagster.core.run_coordinator
  class: QueuedRunCoordinator
  config:
    # Runs wait for the project's lock. A limit would also count runs whose process was killed.
    max_concurrent_runs: -1
    dequeue_interval_seconds: 2
python_logs:
  python_log_level: INFO
run_monitoring:
  enabled: true
retention:
  sensor:
    purge_after_days:
      skipped: 1
telemetry:
  enabled: false
nux:
  enabled: false
