# Headless: an ordinary Service balances connections, and a gRPC client keeps to one. This name
# resolves to every ready replica, and the client spreads its calls over them.
apiVersion: v1
kind: Service
metadata:
  name: tensorwire
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: tensorwire
  ports:
    - name: grpc
      port: 50051
      appProtocol: grpc
