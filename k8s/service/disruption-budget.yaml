apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: boxaudit
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: boxaudit}
