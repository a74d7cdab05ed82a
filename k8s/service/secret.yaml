# This Secret is left empty so that no key is ever committed. No pod starts until you add `api-key` to it.
# See docs/kubernetes.md.
apiVersion: v1
kind: Secret
metadata:
  name: boxaudit
