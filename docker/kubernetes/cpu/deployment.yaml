apiVersion: apps/v1
kind: Deployment
metadata:
  name: peakbox
spec:
  # No `replicas`: the autoscaler owns it, and each apply would reset it.
  selector:
    matchLabels:
      app.kubernetes.io/name: peakbox
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  progressDeadlineSeconds: 1200  # longer than the startup probe allows
  template:
    metadata:
      labels:
        app.kubernetes.io/name: peakbox
    spec:
      # Otherwise the Service named peakbox would set PEAKBOX_PORT to tcp://...
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 90  # over PEAKBOX_DRAIN_DELAY plus PEAKBOX_STOP_TIMEOUT
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: peakbox
      containers:
        - name: peakbox
          image: peakbox:cpu
          env:
            - name: PEAKBOX_API_KEY
              valueFrom:
                secretKeyRef:
                  name: peakbox
                  key: api-key
            # Requests keep arriving until every node has removed the pod's endpoint.
            - name: PEAKBOX_DRAIN_DELAY
              value: "10"
          ports:
            - name: http
              containerPort: 8000
          # The server sizes its threads and its memory budget from the limits.
          resources:
            limits:
              cpu: "2"
              memory: 4Gi
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: cache, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: cache
          emptyDir: {}
        - name: tmp
          emptyDir:
            medium: Memory
