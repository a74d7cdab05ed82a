apiVersion: apps/v1
kind: Deployment
metadata:
  name: boxaudit
spec:
  selector:
    matchLabels: {app: boxaudit}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels: {app: boxaudit}
    spec:
      # Long enough for the preStop sleep (5 s) and for the service to finish its requests (up to 120 s).
      terminationGracePeriodSeconds: 135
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
          args: [serve]
          ports:
            - {name: http, containerPort: 8000}
          env:
            - name: BOXAUDIT_API_KEY
              valueFrom: {secretKeyRef: {name: boxaudit, key: api-key}}
            # Without this, torch starts a thread for each core of the node, whatever the pod's CPU limit.
            - name: OMP_NUM_THREADS
              valueFrom: {resourceFieldRef: {resource: limits.cpu}}
          resources:
            requests: {cpu: "2", memory: 3Gi}
            limits: {cpu: "2", memory: 6Gi}
          # The service does not answer, even on /healthz, until its model is loaded.
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
            failureThreshold: 100
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          # Delay the shutdown: requests keep arriving until every node has removed the pod from the Service.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {sizeLimit: 8Gi}
