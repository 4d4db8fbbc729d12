# Values for the prometheus-adapter Helm chart, which exposes the queue depth to the autoscaler.
rules:
  default: false  # its default rules would expose the same name, unaveraged
  custom:
    - seriesQuery: peakbox_queue_depth{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      metricsQuery: sum by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[2m]))
