# Where writes go.
apiVersion: v1
kind: Service
metadata:
  name: tensorwire-writer
spec:
  selector:
    app.kubernetes.io/name: tensorwire-writer
  ports:
    - name: grpc
      port: 50051
      appProtocol: grpc
