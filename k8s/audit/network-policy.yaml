# Blocks all traffic to and from the audit's pods. They need only the data volume.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: boxaudit-audit
spec:
  podSelector:
    matchLabels: {app: boxaudit-audit}
  policyTypes: [Ingress, Egress]
