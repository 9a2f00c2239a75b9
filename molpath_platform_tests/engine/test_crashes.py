"""Tests of killed runs, worker crashes, full disks and concurrent runs, using real processes."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import dagster as dg
import numpy as np
import psutil
import pytest

from molpath_platform.defs.instance import UNFINISHED_STATUSES, open_instance
from molpath_platform.devices import WorkerResources
from molpath_platform.engine.workers import Crash, LocalWorkers
from molpath_platform.paths import PROJECT_VARIABLE
from molpath_platform_tests.helpers.project_builder import MOLPATH_EXECUTABLE

pytestmark = pytest.mark.usefixtures("stub_figure_rendering")


def start_run(project):
    return subprocess.Popen(
        project.build_command("run", "--json"),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    )


def wait_for_summary(process):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == 0
    return json.loads(output.splitlines()[-1])


def wait_until(condition, timeout_s=240):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def get_cache_mtimes(project):
    """Map each cached result to its mtime. Candidates are deleted by the job that takes them."""
    paths = project.root.glob(".molpath/cache/*/*/*.json")
    return {path: path.stat().st_mtime_ns for path in paths if path.parts[-3] != "candidates"}


def snapshot_fresh_build(project, tmp_path):
    fresh_project = project.copy_inputs(tmp_path / "undisturbed")
    fresh_project.run_successfully()
    return fresh_project.snapshot_tables()


def add_training_patients(project):
    for seed in range(40, 46):
        project.add_patient("train", f"{seed:04}", seed)


@pytest.mark.parametrize("kill_count", [1, pytest.param(20, marks=pytest.mark.slow)])
def test_run_recovers_from_sigkill(slide_project, tmp_path, kill_count, monkeypatch):
    project = slide_project
    rng = np.random.default_rng(kill_count)
    project.run_successfully()
    before = project.snapshot_tables()
    add_training_patients(project)
    after = snapshot_fresh_build(project, tmp_path)
    backup_directory = shutil.copytree(project.root, tmp_path / "saved", symlinks=True)
    start_time = time.monotonic()
    wait_for_summary(start_run(project))
    duration_s = time.monotonic() - start_time
    # Kill at a random time within each of `kill_count` equal intervals, from the same state.
    for run_fraction in (np.arange(kill_count) + rng.random(kill_count)) / kill_count:
        shutil.rmtree(project.root)
        shutil.copytree(backup_directory, project.root, symlinks=True)
        process = start_run(project)
        time.sleep(run_fraction * duration_s)
        workers = psutil.Process(process.pid).children()
        process.kill()
        process.communicate()
        wait_until(lambda workers=workers: not any(map(is_alive, workers)), 30)
        assert project.snapshot_tables() in (before, after)
        cache_mtimes = get_cache_mtimes(project)
        wait_for_summary(start_run(project))
        assert project.snapshot_tables() == after
        assert cache_mtimes.items() <= get_cache_mtimes(project).items()
        monkeypatch.setenv(PROJECT_VARIABLE, "")
        with open_instance(project.root) as instance:
            assert instance.get_runs(dg.RunsFilter(statuses=UNFINISHED_STATUSES)) == []


def find_local_workers(process):
    children = psutil.Process(process.pid).children()
    return [child for child in children if "spawn_main" in " ".join(child.cmdline())]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.slow
def test_run_recovers_from_killed_workers(slide_project, tmp_path):
    process = start_run(slide_project)
    killed_count = 0
    for kind in ("patches", "embeddings"):
        wait_until(
            lambda kind=kind: list(slide_project.root.glob(f".molpath/cache/{kind}/*/*.json"))
        )
        for worker in find_local_workers(process):
            worker.kill()
            killed_count += 1
    assert killed_count >= 2
    assert wait_for_summary(process)["failed"] == []
    assert slide_project.snapshot_tables() == snapshot_fresh_build(slide_project, tmp_path)


def crash_on_three(job, placement):
    return os._exit(1) if job == 3 else job * 2


def test_crashing_job_does_not_affect_other_jobs():
    workers = LocalWorkers()
    try:
        results = dict(workers.map(crash_on_three, range(6), [WorkerResources()] * 2))
    finally:
        workers.close()
    assert results == {0: 0, 1: 2, 2: 4, 3: Crash(), 4: 8, 5: 10}


def test_failed_writes_keep_published_tables(project, tmp_path):
    project.run_successfully()
    before = project.snapshot_tables()
    add_training_patients(project)
    for limit_bytes in (2_000, 1_000_000):
        process = project.run_cli(
            "run",
            status=1,
            preexec_fn=lambda size_bytes=limit_bytes: resource.setrlimit(
                resource.RLIMIT_FSIZE, (size_bytes, size_bytes)
            ),
        )
        assert "disk is full" in process.stderr
        assert project.snapshot_tables() == before
    project.run_pipeline_cli()
    assert project.snapshot_tables() == snapshot_fresh_build(project, tmp_path)


@pytest.mark.slow
def test_full_file_system_keeps_published_tables(slide_project, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=120m", "tmpfs", disk]).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        project = slide_project.copy_inputs(disk / "project")
        project.run_pipeline_cli()
        before = project.snapshot_tables()
        add_training_patients(project)
        after = snapshot_fresh_build(project, tmp_path)
        for free_bytes in (0, 30_000, 150_000, 400_000, 1_000_000, 3_000_000):
            (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - free_bytes))
            assert "disk is full" in project.run_cli("run", status=1).stderr
            assert project.snapshot_tables() == before
            (disk / "filler").unlink()
        project.run_pipeline_cli()
        assert project.snapshot_tables() == after
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_concurrent_runs_give_reader_consistent_tables(project, tmp_path):
    project.run_successfully()
    add_training_patients(project)
    runs = [start_run(project), start_run(project)]
    observed_counts = set()
    count_query = (
        "SELECT (SELECT count(*) FROM slides), (SELECT count(*) FROM patient_predictions), (SELECT "
        "count(*) FROM patient_calls)"
    )
    project.add_patient("train", "0500", 500)
    while any(process.poll() is None for process in runs):
        observed_counts.update(project.query_rows(count_query))
        time.sleep(0.05)
    assert sum(wait_for_summary(process)["models_trained"] for process in runs) >= 1
    assert all(len(set(state)) == 1 for state in observed_counts)
    project.run_successfully()
    assert project.snapshot_tables() == snapshot_fresh_build(project, tmp_path)


@contextmanager
def start_dask_cluster(directory):
    dask = str(Path(MOLPATH_EXECUTABLE).with_name("dask"))
    scheduler_file = directory / "scheduler.json"
    common_arguments = [
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        "--scheduler-file",
        scheduler_file,
    ]
    commands = [[dask, "scheduler", "--port", "0", *common_arguments]]
    commands += [[dask, "worker", "--nthreads", "1", "--no-nanny", *common_arguments]] * 2
    processes = [
        subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL) for command in commands
    ]
    try:
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"))
        yield json.loads(scheduler_file.read_text())["address"], processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.slow
@pytest.mark.parametrize("interrupted_stage", [None, "patches", "embeddings"])
def test_dask_and_local_workers_give_identical_tables(slide_project, tmp_path, interrupted_stage):
    expected_snapshot = snapshot_fresh_build(slide_project, tmp_path)
    with start_dask_cluster(tmp_path) as (address, workers):
        slide_project.config["compute"] = {"scheduler": address}
        process = start_run(slide_project)
        if interrupted_stage:
            wait_until(
                lambda: list(
                    slide_project.root.glob(f".molpath/cache/{interrupted_stage}/*/*.json")
                )
            )
            assert not find_local_workers(process)
            workers[0].send_signal(signal.SIGKILL)
        assert wait_for_summary(process)["slides_processed"] == 14
    assert slide_project.snapshot_tables() == expected_snapshot


def test_gpu_lock_is_exclusive_and_released_on_process_exit(tmp_path):
    script = (
        "from molpath_platform.engine.locks import lock_gpu\n"
        "from molpath_platform.engine.progress import configure_console_logging\n"
        "configure_console_logging()\n"
        "with lock_gpu(): print(flush=True); input()"
    )
    popen_options = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | {
        "env": os.environ | {"HOME": str(tmp_path)}
    }
    with subprocess.Popen([sys.executable, "-c", script], **popen_options) as holder:
        holder.stdout.readline()
        with subprocess.Popen([sys.executable, "-c", script], **popen_options) as waiter:
            assert b"Waiting for the GPU" in waiter.stderr.readline()
            holder.kill()
            assert waiter.communicate(b"\n", timeout=30)[0] == b"\n"
