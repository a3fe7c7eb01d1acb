"""What `cluster up` accepts, and the job scripts that it writes. tests/real runs them under SLURM."""

import subprocess

import pytest

from mcqr_dist import InputError, cluster
from tests.real.support import clusters_in, succeed
from tests.support import run


@pytest.fixture(autouse=True)
def home(tmp_path):
    with clusters_in(tmp_path / "it's $(touch ran) here") as folder:
        yield folder
        assert not folder.exists()


@pytest.mark.parametrize(
    ("kind", "directives"),
    [
        ("slurm", ["-p long", "-A lab", "--cpus-per-task=4", "--mem=16G", "-t 02:00:00"]),
        ("pbs", ["-q long", "-A lab", "-l select=1:ncpus=4:mem=16GB", "-l walltime=02:00:00"]),
    ],
)
def test_a_dry_run_prints_the_job_script(kind, directives):
    options = ["--queue", "long", "--account", "lab", "--walltime", "02:00:00", "--cores", 4, "--memory", "16GiB"]
    script = succeed("cluster", "up", "big", "--kind", kind, *options, "--dry-run")
    mark = {"slurm": "#SBATCH", "pbs": "#PBS"}[kind]
    assert {f"{mark} {directive}" for directive in directives} <= set(script.splitlines())
    assert "--memory-limit 4.00GiB" in script
    assert "--workers 4" in script


def test_days_are_written_as_hours_for_pbs():
    assert "#PBS -l walltime=50:30:00" in cluster.job_script("big", kind="pbs", walltime="2-02:30:00").splitlines()


@pytest.mark.parametrize("kind", ["slurm", "pbs"])
def test_paths_in_a_job_script_stay_text(kind, home, tmp_path):
    python = tmp_path / "py thon;`touch ran`%s'"
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    python.chmod(0o700)
    script = cluster.job_script("big", kind=kind, python=python)
    words = subprocess.run(["bash"], input=script, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert words.splitlines()[-2:] == ["--keys", str(home / "big" / "tls.pem")]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("../up", {}, "name"),
        ("a b", {}, "name"),
        ("a\n", {}, "name"),
        ("a", {"kind": "lsf"}, "kind must be"),
        ("a", {"workers": -1}, "workers must be"),
        ("a", {"workers": 513}, "workers must be"),
        ("a", {"wait": -1}, "wait must be"),
        ("a", {"threads": 2}, "Unknown option"),
        ("a", {"queue": "long"}, "goes with kind slurm or pbs"),
        ("a", {"listen": "head"}, "goes with kind"),
        ("a", {"memory": "4"}, "size such as"),
        ("a", {"memory": "0GB"}, "more than nothing"),
        ("a", {"kind": "ssh"}, "needs hosts"),
        ("a", {"kind": "ssh", "hosts": "-v"}, "SSH destinations"),
        ("a", {"kind": "ssh", "hosts": "a,,b"}, "SSH destinations"),
        ("a", {"kind": "ssh", "hosts": "a;b"}, "SSH destinations"),
        ("a", {"kind": "ssh", "hosts": "a", "ssh_config": "absent"}, "not a file"),
        ("a", {"kind": "slurm", "queue": "long\ndate"}, "queue must be"),
        ("a", {"kind": "slurm", "account": "lab --exclusive"}, "account must be"),
        ("a", {"kind": "pbs", "walltime": "2 hours"}, "walltime must be"),
        ("a", {"kind": "pbs", "walltime": "120"}, "hours, minutes and seconds"),
        ("a", {"kind": "slurm", "walltime": "02:00"}, "hours, minutes and seconds"),
        ("a", {"kind": "pbs", "cores": 0}, "cores must be"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(name, options, message):
    with pytest.raises(InputError, match=message):
        cluster.up(name, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["up", "a", "--kind", "pbs"], "needs qsub"),
        (["up", "a", "--dry-run"], "have a job script"),
        (["down", "a"], "no cluster named a"),
        (["scale", "a"], "number of workers"),
    ],
)
def test_bad_commands_exit_with_2(arguments, message, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    done = run("cluster", *arguments)
    assert done.returncode == 2
    assert message in done.stderr
