# Allows incoming traffic from this namespace, and from any namespace with the label boxaudit/client=true.
# Blocks all outgoing traffic.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: boxaudit
spec:
  podSelector:
    matchLabels: {app: boxaudit}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels: {boxaudit/client: "true"}
      ports:
        - port: 8000
