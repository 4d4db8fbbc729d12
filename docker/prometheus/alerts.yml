# These rules expect the servers to be scraped as the job `peakbox`.
groups:
  - name: peakbox
    rules:
      - alert: PeakboxDown
        expr: absent(up{job="peakbox"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No server can be scraped. They are all down, or Prometheus has the wrong key.

      - alert: PeakboxServerDown
        expr: up{job="peakbox"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."

      - alert: PeakboxNotReady
        expr: up{job="peakbox"} == 1 unless on (instance) peakbox_model_info == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is running, and has no model loaded."

      - alert: PeakboxRestarting
        expr: max by (instance) (resets(peakbox_requests_total[30m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps restarting. Check its log, device and memory."

      - alert: PeakboxProcessDied
        expr: increase(peakbox_process_restarts_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} restarted a dead {{ $labels.process }}. Check its log and memory."

      - alert: PeakboxErrors
        expr: >
          sum by (model) (rate(peakbox_requests_total{route!~".*(health|ready|metrics).*",status=~"5.."}[5m]))
          / sum by (model) (rate(peakbox_requests_total{route!~".*(health|ready|metrics).*"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value | humanizePercentage }} of requests for {{ or $labels.model "no model" }} fail or exceed their deadline.'

      - alert: PeakboxOverloaded
        expr: >
          sum by (model) (rate(peakbox_requests_total{status="429"}[5m]))
          / sum by (model) (rate(peakbox_requests_total{route!~".*(health|ready|metrics).*"}[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of requests for {{ or $labels.model "no model" }} get 429. Add cores or servers.'

      - alert: PeakboxSlow
        expr: >
          histogram_quantile(0.95,
            sum by (model, stage, le) (rate(peakbox_stage_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "p95 latency is over 5 s in stage {{ $labels.stage }} for {{ $labels.model }}."

      - alert: PeakboxModelLoadFailed
        expr: peakbox_model_load_failed == 1
        for: 5m  # a file that is still being copied cannot be loaded either
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} cannot load {{ or $labels.model "a directory" }}. See its log.'

      - alert: PeakboxRevisionsDiffer
        expr: count by (model) (count by (model, revision) (peakbox_model_info == 1)) > 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The servers have different revisions of {{ $labels.model }}."
