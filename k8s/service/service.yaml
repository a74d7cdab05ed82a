apiVersion: v1
kind: Service
metadata:
  name: boxaudit
spec:
  selector: {app: boxaudit}
  ports:
    - {name: http, port: 80, targetPort: http}
