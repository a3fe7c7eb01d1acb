"""How Dask is set up in every scheduler and worker that this package starts, and the key that they share."""

from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distributed import Security

LOOPBACK = "127.0.0.1"
CONNECT_SECONDS = 15

# Keys in the scheduler's metadata.
JOBS = "mcqr-dist-jobs"  # what each running fit or bootstrap last said
QUEUED = "mcqr-dist-queued"  # how many workers wait in a batch queue

DASK = {
    "distributed.worker.http.routes": [],  # nothing here needs them, and TLS does not cover them
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.scheduler.worker-ttl": "2 minutes",
    "distributed.scheduler.work-stealing-interval": "100ms",  # a pass is over in seconds
    # Each lost worker counts against the tasks that it had, and jobs that reach their walltime are routine.
    "distributed.scheduler.allowed-failures": 10,
}

WORKER_ENVIRONMENT = {
    # With small thresholds glibc maps and unmaps every array, and the page faults take a quarter of the time.
    "MALLOC_TRIM_THRESHOLD_": str(64 * 2**20),
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONHASHSEED": "1",  # Dask's shuffles need every worker to hash alike
}


def new_keys() -> str:
    """A private key and its self-signed certificate, as PEM text."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "mcqr-dist")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        # Security.temporary() starts at this second, so a host whose clock is behind would reject it.
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=3650),
    ).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return (certificate.public_bytes(pem) + private).decode()


def security_of(keys: str) -> "Security":
    """Mutual TLS from one key: whoever holds it belongs to the cluster."""
    from distributed import Security

    roles = {f"tls_{role}_{part}": keys for role in ("client", "scheduler", "worker") for part in ("cert", "key")}
    return Security(require_encryption=True, tls_ca_file=keys, **roles)
