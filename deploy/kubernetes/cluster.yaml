# A scheduler and its workers. They need the secret mcqr-tls: see docs/clusters.md.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: mcqr-data}
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata: {name: mcqr-scheduler}
spec:
  selector: {app: mcqr-scheduler}
  ports:
    - {name: tls, port: 8786}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: mcqr-scheduler}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: mcqr-scheduler}
  template:
    metadata:
      labels: {app: mcqr-scheduler}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: scheduler
          image: mcqr-dist:0.3.1
          command: [dask, scheduler, --protocol, tls, --port, "8786", --dashboard-address, "127.0.0.1:8787"]
          ports:
            - containerPort: 8786
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - {name: tls, secret: {secretName: mcqr-tls, defaultMode: 288}}  # 0440
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: mcqr-worker}
spec:
  replicas: 4
  selector:
    matchLabels: {app: mcqr-worker}
  template:
    metadata:
      labels: {app: mcqr-worker}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: worker
          image: mcqr-dist:0.3.1
          command:
            [dask, worker, "tls://mcqr-scheduler:8786", --nthreads, "1", --no-dashboard, --dashboard-address, "127.0.0.1:0"]
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {cpu: "1", memory: 4Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: data, mountPath: /data}
      volumes:
        - {name: tls, secret: {secretName: mcqr-tls, defaultMode: 288}}  # 0440
        - {name: data, persistentVolumeClaim: {claimName: mcqr-data}}
