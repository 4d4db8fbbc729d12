apiVersion: apps/v1
kind: Deployment
metadata:
  name: peakbox
spec:
  # An old pod terminates first, since there may be no spare GPU for a new one.
  strategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  template:
    spec:
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: peakbox
          image: peakbox:cuda13
          resources:
            limits:
              cpu: "4"
              memory: 8Gi
              nvidia.com/gpu: "1"
