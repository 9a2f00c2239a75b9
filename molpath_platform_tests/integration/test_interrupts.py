"""Ctrl-C and SIGTERM end a command with one line and the shell's usual exit status."""

import os
import signal
import subprocess
import time

import pytest


@pytest.mark.parametrize(
    ("signal_number", "last_finished_step"),
    [(signal.SIGINT, "slides[a]"), (signal.SIGTERM, "studies/s/model")],
)
def test_interrupted_run(published_project, signal_number, last_finished_step):
    before = published_project.snapshot_tables()
    published_project.add_patient("a", "PAT-0060", 60)
    command = published_project.build_command("run")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        next(line for line in process.stderr if f"✓ {last_finished_step}" in line)
        time.sleep(0.3)
        os.killpg(process.pid, signal_number)
        output = process.stderr.read()
    assert process.returncode == 128 + signal_number, output
    assert output.splitlines()[-1].startswith("Interrupted")
    assert "Traceback" not in output and "Dagster" not in output
    assert published_project.snapshot_tables() == before
    assert not list(published_project.root.glob(".molpath/failures/*"))
    published_project.run_successfully()
    assert published_project.query_scalar("SELECT n_patients FROM models") == 41


def test_interrupted_query(published_project):
    published_project.config["simulated"] = True
    published_project.run_successfully()
    command = published_project.build_command(
        "sql", "SELECT sum(hash(range)) FROM range(1e13::BIGINT)"
    )
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert "Simulated" in process.stderr.readline()
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)
        try:
            assert process.communicate(timeout=60)[1].startswith("Interrupted")
        finally:
            process.kill()
    assert process.returncode == 130
