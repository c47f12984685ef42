# The folder of NAME.npy files that the writer fills and the replicas follow.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tensorwire-data
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 10Gi
