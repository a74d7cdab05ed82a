apiVersion: batch/v1
kind: Job
metadata:
  name: boxaudit-merge
spec:
  # Set this to false once the shards have finished. See docs/kubernetes.md.
  suspend: true
  backoffLimit: 0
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
          args: [merge, /data/shards, --out, /data/audit]
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 6Gi}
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
