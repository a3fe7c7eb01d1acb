"""deploy/ against its schemas and the package. tests/real runs the commands in it."""

import os
import subprocess
import sys

import kubernetes_validate
import pytest

import mcqr_dist
from mcqr_dist.cluster.settings import WORKER_ENVIRONMENT, security_of
from tests.real.containers import DEPLOY, containers, image_environment, manifests


@pytest.mark.parametrize("manifest", manifests(), ids=lambda item: f"{item['kind']}-{item['metadata']['name']}")
def test_manifests_match_the_kubernetes_schema(manifest):
    kubernetes_validate.validate(manifest, "1.34", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(manifest | {"spec": manifest["spec"] | {"misspelt": 1}}, "1.34", strict=True)


def test_the_compose_file_matches_its_schema_and_publishes_no_port():
    command = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.compose-spec"]
    done = subprocess.run([*command, DEPLOY / "compose.yaml"], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not any("ports" in service for service in containers("compose").values())


def test_containers_run_this_version_with_the_workers_settings():
    images = {item["image"] for system in ("compose", "kubernetes") for item in containers(system).values()}
    assert images == {f"mcqr-dist:{mcqr_dist.__version__}"}
    for name in ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"):
        assert image_environment()[name] == WORKER_ENVIRONMENT[name]


def test_the_images_scheduler_does_not_start_without_keys():
    dask = [sys.executable, "-m", *containers("compose")["scheduler"]["command"], "--host", "127.0.0.1"]
    done = subprocess.run(dask, env=os.environ | image_environment(), capture_output=True, text=True, timeout=60)
    assert done.returncode != 0
    assert "No such file" in done.stderr


def test_make_keys_writes_a_private_file_once(tmp_path):
    command, keys = [DEPLOY / "make-keys", tmp_path / "my tls"], tmp_path / "my tls" / "tls.pem"
    subprocess.run(command, check=True, capture_output=True)
    first = keys.read_text()
    assert keys.stat().st_mode & 0o777 == 0o600
    assert security_of(first).get_listen_args("scheduler")["ssl_context"] is not None
    assert subprocess.run(command, capture_output=True).returncode != 0
    assert keys.read_text() == first
