# Dagster's own settings. Results never depend on its storage, which holds only the run log.
storage:
  custom:
    module: molpath_platform.defs.instance
    class: ProjectStorage
# Runs wait for the project's lock, so they need no queue.
run_coordinator:
  module: dagster.core.run_coordinator
  class: DefaultRunCoordinator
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
