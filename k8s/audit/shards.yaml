apiVersion: batch/v1
kind: Job
metadata:
  name: boxaudit-shards
spec:
  completionMode: Indexed
  # This must equal the N of --shard I/N below.
  completions: 8
  parallelism: 8
  backoffLimitPerIndex: 3
  # A pod that is killed is retried, and resumes its shard. Exit codes 1 (an image could not be checked) and 2 (the
  # command could not run) are not retried, because another attempt would fail in the same way.
  podFailurePolicy:
    rules:
      - action: FailIndex
        onExitCodes: {operator: In, values: [1, 2]}
  template:
    metadata:
      labels: {app: boxaudit-audit}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: boxaudit
          image: boxaudit
          args: [audit, /data/dataset, --model, /model, --shard, $(INDEX)/8, --out, /data/shards/$(INDEX)]
          env:
            - name: INDEX
              valueFrom: {fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
            - {name: BOXAUDIT_CACHE, value: /tmp/cache}
            # Without this, torch starts a thread for each core of the node, whatever the pod's CPU limit.
            - name: OMP_NUM_THREADS
              valueFrom: {resourceFieldRef: {resource: limits.cpu}}
          resources:
            requests: {cpu: "2", memory: 3Gi}
            limits: {cpu: "2", memory: 6Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: boxaudit-data}
        - name: tmp
          emptyDir: {sizeLimit: 10Gi}
