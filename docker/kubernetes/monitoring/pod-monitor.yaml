# Makes the Prometheus Operator scrape each pod, with the key, as the job `peakbox`.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: peakbox
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: peakbox
  podMetricsEndpoints:
    - port: http
      interval: 15s
      authorization:
        credentials:
          name: peakbox
          key: api-key
