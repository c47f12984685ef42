# The one server that writes to the data folder. It needs the same Secret as the replicas.
# Unlike a Deployment, a StatefulSet starts no second pod while the first may still be running.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tensorwire-writer
spec:
  replicas: 1
  serviceName: tensorwire-writer
  selector:
    matchLabels:
      app.kubernetes.io/name: tensorwire-writer
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tensorwire-writer
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        # The image's group, so that it may write to the volume.
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: server
          image: tensorwire:0.3.0-cpu
          env:
            - name: TENSORWIRE_BACKEND
              value: numba
            - name: TENSORWIRE_WARM
              value: "1"
            - name: TENSORWIRE_TOKEN_FILE
              value: /secrets/token
            - name: TENSORWIRE_LOG_FORMAT
              value: json
            - name: TENSORWIRE_HEALTH_LISTEN
              value: 0.0.0.0:50052
            - name: TENSORWIRE_METRICS_LISTEN
              value: 0.0.0.0:9090
          ports:
            - name: grpc
              containerPort: 50051
            - name: metrics
              containerPort: 9090
          startupProbe:
            grpc:
              port: 50052
              service: liveness
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 120
          readinessProbe:
            grpc:
              port: 50052
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            grpc:
              port: 50052
              service: liveness
            periodSeconds: 20
            timeoutSeconds: 10
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]
          resources:
            requests:
              cpu: "4"
              memory: 8Gi
            limits:
              cpu: "4"
              memory: 8Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: data
              mountPath: /data
            - name: cache
              mountPath: /cache
            - name: token
              mountPath: /secrets
              readOnly: true
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: tensorwire-data
        - name: cache
          emptyDir: {}
        - name: token
          secret:
            secretName: tensorwire
