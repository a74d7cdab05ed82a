# It holds no key, so that none is ever committed. No pod starts until you add `api-key`: see docs/kubernetes.md.
apiVersion: v1
kind: Secret
metadata:
  name: boxaudit
