apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../service
images:
  - name: registry.example.com/boxaudit
    newTag: gpu
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: boxaudit
      spec:
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: boxaudit
                resources:
                  limits: {nvidia.com/gpu: 1, memory: 8Gi}
