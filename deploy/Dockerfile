# One image for the scheduler, the workers and the driver. From the repository's root:
#     docker build --file deploy/Dockerfile --tag mcqr-dist:0.3.1 .
FROM python:3.14-slim

COPY . /src
RUN python -m pip install --no-cache-dir "/src[s3]"

# Every connection needs the key that is mounted at /tls. Without it nothing starts.
ENV DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=True \
    DASK_DISTRIBUTED__COMM__TLS__CA_FILE=/tls/tls.pem \
    DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT=/tls/tls.pem \
    DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT=/tls/tls.pem \
    DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT=/tls/tls.pem

# As for the workers that mcqr-dist starts itself: see mcqr_dist/cluster/settings.py.
ENV MALLOC_TRIM_THRESHOLD_=67108864 \
    MALLOC_MMAP_THRESHOLD_=33554432 \
    DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES=10

# The container may run as any user, who has no home and cannot write beside the package.
ENV HOME=/tmp NUMBA_CACHE_DIR=/tmp/numba
USER 10001
WORKDIR /data
CMD ["mcqr-dist", "--help"]
