# A scheduler and workers on one Docker host. docs/clusters.md has the commands. No port is published.
name: mcqr-dist

x-common: &common
  image: mcqr-dist:0.3.1
  user: "${MCQR_USER:?Set MCQR_USER to the uid:gid that owns the keys and the data}"
  init: true
  volumes:
    - ./tls:/tls:ro
    - "${MCQR_DATA:?Set MCQR_DATA to the folder that holds the data}:/data"

services:
  scheduler:
    <<: *common
    command: [dask, scheduler, --protocol, tls, --port, "8786", --dashboard-address, "127.0.0.1:8787"]
    restart: unless-stopped

  worker:
    <<: *common
    command: [dask, worker, "tls://scheduler:8786", --nthreads, "1", --no-dashboard, --dashboard-address, "127.0.0.1:0"]
    depends_on: [scheduler]
    restart: unless-stopped
    deploy:
      replicas: 2

  fit:
    <<: *common
    command: [mcqr-dist, fit, /data/data.zarr, --scheduler, "tls://scheduler:8786", --out, /data/fit.json]
    depends_on: [worker]
    profiles: [driver]
