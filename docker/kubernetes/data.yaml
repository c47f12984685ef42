# The folder of NAME.npy files that the replicas read, and that a job or one writing server fills.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tensorwire-data
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 10Gi
