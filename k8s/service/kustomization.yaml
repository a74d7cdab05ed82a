apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - autoscaler.yaml
  - disruption-budget.yaml
  - network-policy.yaml
  - secret.yaml
images:
  - name: boxaudit
    newName: registry.example.com/boxaudit
    newTag: latest
