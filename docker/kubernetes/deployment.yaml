# Replicas that follow the writer's data folder. They need the Secret `tensorwire`, with the key `token`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tensorwire
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: tensorwire
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tensorwire
    spec:
      automountServiceAccountToken: false
      # The pause before SIGTERM, the server's grace period of 25, and some to spare.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: server
          image: tensorwire:0.3.0-cpu
          env:
            - name: TENSORWIRE_READ_ONLY
              value: "1"
            - name: TENSORWIRE_FOLLOW
              value: "1"
            - name: TENSORWIRE_BACKEND
              value: numba
            - name: TENSORWIRE_WARM
              value: "1"
            - name: TENSORWIRE_TOKEN_FILE
              value: /secrets/token
            - name: TENSORWIRE_LOG_FORMAT
              value: json
            # Probes come from outside the pod, in plaintext and with no token.
            - name: TENSORWIRE_HEALTH_LISTEN
              value: 0.0.0.0:50052
            - name: TENSORWIRE_METRICS_LISTEN
              value: 0.0.0.0:9090
          ports:
            - name: grpc
              containerPort: 50051
            - name: metrics
              containerPort: 9090
          # Up to ten minutes to read the data folder and compile the kernels.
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
          # This name ignores lag, or one slow commit would restart every replica.
          livenessProbe:
            grpc:
              port: 50052
              service: liveness
            periodSeconds: 20
            timeoutSeconds: 10
          lifecycle:
            # An idle server exits at once, before its address has left the Service.
            preStop:
              exec:
                command: [sleep, "5"]
          # The server takes its thread count and its memory budget from the limits.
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
              readOnly: true
            - name: cache
              mountPath: /cache
            - name: token
              mountPath: /secrets
              readOnly: true
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: tensorwire-data
            readOnly: true
        - name: cache
          emptyDir: {}
        - name: token
          secret:
            secretName: tensorwire
