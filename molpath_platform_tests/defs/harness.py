"""Drive a project's Dagster definitions in this process, and read them through GraphQL."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import dagster as dg
from dagster._core.remote_origin import InProcessCodeLocationOrigin
from dagster._core.test_utils import InProcessTestWorkspaceLoadTarget
from dagster._core.types.loadable_target_origin import LoadableTargetOrigin
from dagster._core.workspace.context import WorkspaceProcessContext
from dagster_graphql.test.utils import execute_dagster_graphql

from molpath_platform.defs.instance import QUIET_RUN_CONFIG, open_instance
from molpath_platform.defs.location import build_definitions
from molpath_platform.defs.names import build_asset_key
from molpath_platform.engine.steps import format_step_id
from molpath_platform.paths import PROJECT_VARIABLE

STATUS_QUERY = """{
  assetNodes {
    assetKey {path} isMaterializable partitionKeys staleStatus
    partitionStats {numMaterialized numPartitions}
    assetChecksOrError {... on AssetChecks {checks {
      name
      executionForLatestMaterialization {status evaluation {description severity}}
      partitionStatuses {
        ... on AssetCheckDefaultPartitionStatuses {succeededPartitions failedPartitions}
      }
    }}}
  }
}"""
PARTITIONS_QUERY = """query($keys: [AssetKeyInput!]) {
  assetNodes(assetKeys: $keys) {assetKey {path} staleStatusByPartition}
}"""
METADATA_FRAGMENT = """metadataEntries {
  label
  ... on TextMetadataEntry {text}
  ... on IntMetadataEntry {intValue}
  ... on FloatMetadataEntry {floatValue}
  ... on TableMetadataEntry {table {records}}
}"""
served_definitions = None
"""What the in-process code location loads."""


def fetch_nodes(query):
    """Return every asset with its `statuses` by partition. `query` executes GraphQL."""
    nodes = query(STATUS_QUERY)["assetNodes"]
    for node in nodes:
        node["statuses"] = {None: node["staleStatus"]}
    partitioned_nodes = {
        str(node["assetKey"]): node
        for node in nodes
        if node["partitionKeys"] and node["isMaterializable"]
    }
    if partitioned_nodes:
        keys = [node["assetKey"] for node in partitioned_nodes.values()]
        for result in query(PARTITIONS_QUERY, keys=keys)["assetNodes"]:
            node = partitioned_nodes[str(result["assetKey"])]
            statuses = zip(node["partitionKeys"], result["staleStatusByPartition"], strict=True)
            node["statuses"] = dict(statuses)
    return nodes


def parse_stale_ids(nodes):
    """Return the step ids that Dagster calls stale or missing, in the result of `fetch_nodes`."""
    stale_ids = set()
    for node in nodes:
        for cohort, status in node["statuses"].items():
            if status != "FRESH":
                stale_ids.add(format_step_id("/".join(node["assetKey"]["path"]), cohort))
    return stale_ids


def parse_unpassed_checks(nodes):
    """Return the (step id, name) of each check that failed or has no result for the last build."""
    unpassed_checks = set()
    for node in nodes:
        key = "/".join(node["assetKey"]["path"])
        for check in node["assetChecksOrError"]["checks"]:
            if check["partitionStatuses"]:
                succeeded = check["partitionStatuses"]["succeededPartitions"]
                cohorts = set(node["partitionKeys"]) - set(succeeded)
            else:
                execution = check["executionForLatestMaterialization"]
                cohorts = [] if execution and execution["status"] == "SUCCEEDED" else [None]
            unpassed_checks.update((format_step_id(key, name), check["name"]) for name in cohorts)
    return unpassed_checks


def parse_metadata(entries):
    """Return the values of the GraphQL `entries` of METADATA_FRAGMENT, by label."""
    return {entry.pop("label"): next(iter(entry.values()), None) for entry in entries}


class DagsterHarness(ExitStack):
    """The daemon's and the web server's view of the project at `root`, without their processes."""

    def __init__(self, root):
        super().__init__()
        self.root = Path(root)
        # A schedule's context opens the instance again, as a process of the server does.
        self.enter_context(patch.dict(os.environ, {PROJECT_VARIABLE: str(self.root)}))
        self.instance = self.enter_context(open_instance(self.root))
        self.cursors = {}
        self.reload()

    def reload(self):
        self.definitions = build_definitions(self.root)
        self._workspace = None

    def query(self, query, **variables):
        global served_definitions
        if self._workspace is None:
            served_definitions = self.definitions
            target = LoadableTargetOrigin(
                executable_path=sys.executable,
                module_name=__name__,
                attribute="served_definitions",
                working_directory=os.getcwd(),  # noqa: PTH109
            )
            origin = InProcessCodeLocationOrigin(target, location_name="molpath")
            self._workspace = self.enter_context(
                WorkspaceProcessContext(self.instance, InProcessTestWorkspaceLoadTarget(origin))
            )
        result = execute_dagster_graphql(self._workspace.create_request_context(), query, variables)
        assert not result.errors
        return result.data

    def fetch_nodes(self):
        return fetch_nodes(self.query)

    def fetch_metadata(self, key, partition=None):
        """Return the metadata of each materialization of the asset `key`, newest first."""
        data = self.query(
            f"""query($path: [String!]!, $partitions: [String!]) {{
              assetNodeOrError(assetKey: {{path: $path}}) {{... on AssetNode {{
                assetMaterializations(partitions: $partitions) {{{METADATA_FRAGMENT}}}
              }}}}
            }}""",
            path=key.split("/"),
            partitions=partition and [partition],
        )
        events = data["assetNodeOrError"]["assetMaterializations"]
        return [parse_metadata(event["metadataEntries"]) for event in events]

    def fetch_check(self, key, name="is_current", partition=None):
        """Return the last evaluation of a check, with its metadata by label."""
        data = self.query(
            f"""query($path: [String!]!, $name: String!, $partition: String) {{
              assetCheckExecutions(
                assetKey: {{path: $path}}, checkName: $name, partition: $partition, limit: 1
              ) {{evaluation {{success severity description {METADATA_FRAGMENT}}}}}
            }}""",
            path=key.split("/"),
            name=name,
            partition=partition,
        )
        evaluation = data["assetCheckExecutions"][0]["evaluation"]
        return evaluation | parse_metadata(evaluation.pop("metadataEntries"))

    def count_events(self):
        return self.instance.event_log_storage.get_maximum_record_id()

    def tick_sensor(self, name="report_status", **options):
        with dg.build_sensor_context(
            self.instance, self.cursors.get(name), definitions=self.definitions, **options
        ) as context:
            tick = self.definitions.resolve_sensor_def(name).evaluate_tick(context)
        self.cursors[name] = tick.cursor
        return tick

    def tick_schedule(self, cohort):
        repository = self.definitions.get_repository_def()
        with dg.build_schedule_context(self.instance, repository_def=repository) as context:
            return repository.get_schedule_def(f"ingest_{cohort}").evaluate_tick(context)

    def execute_request(self, tick):
        """Execute the one run that `tick` requests."""
        (request,) = tick.run_requests
        return self.definitions.resolve_job_def("refresh").execute_in_process(
            request.run_config, self.instance, tags=request.tags, raise_on_error=False
        )

    def materialize(self, *keys, partition=None):
        """Launch the assets `keys` as the UI's Materialize button does."""
        return self.definitions.resolve_implicit_global_asset_job_def().execute_in_process(
            QUIET_RUN_CONFIG,
            self.instance,
            asset_selection=[build_asset_key(key) for key in keys],
            tags={"dagster/partition": partition} if partition else None,
            raise_on_error=False,
        )
