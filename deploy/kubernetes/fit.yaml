# One fit. If its pod or the scheduler is lost, the next pod resumes from the last pass.
apiVersion: batch/v1
kind: Job
metadata: {name: mcqr-fit}
spec:
  backoffLimit: 4
  podFailurePolicy:
    rules:
      - action: FailJob  # bad input, or not converged: another try would end the same way
        onExitCodes: {operator: In, values: [2, 3]}
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: fit
          image: mcqr-dist:0.3.1
          command:
            [mcqr-dist, fit, /data/data.zarr, --scheduler, "tls://mcqr-scheduler:8786", --wait, "600", --out, /data/fit.json]
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: data, mountPath: /data}
      volumes:
        - {name: tls, secret: {secretName: mcqr-tls, defaultMode: 288}}  # 0440
        - {name: data, persistentVolumeClaim: {claimName: mcqr-data}}
