# Turns the Deployment of kubernetes/ into one with a GPU for each replica:
#
#   kubectl patch deployment tensorwire --patch-file docker/kubernetes-gpu.yaml
spec:
  template:
    spec:
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: server
          image: tensorwire:0.3.0-cuda
          env:
            # Named, so that a pod whose GPU does not work fails, and does not serve from its CPU.
            - name: TENSORWIRE_BACKEND
              value: cuda
          resources:
            limits:
              nvidia.com/gpu: 1
