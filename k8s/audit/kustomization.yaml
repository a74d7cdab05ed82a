apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - shards.yaml
  - merge.yaml
  - network-policy.yaml
images:
  - name: boxaudit
    newName: registry.example.com/boxaudit
    newTag: latest
