apiVersion: v1
kind: Service
metadata:
  name: tandem
spec:
  selector:
    app.kubernetes.io/part-of: tandem
    app.kubernetes.io/component: gateway
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    - {name: http, port: 8000, targetPort: http, appProtocol: http}
