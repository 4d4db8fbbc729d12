# For `promtool test rules`. Each case lists every alert that fires, so no other may.
rule_files: [../../docker/prometheus/alerts.yml]
evaluation_interval: 1m
tests:
  - name: a healthy pair, with bad images, unready probes, a restart and a rollout, is quiet
    interval: 1m
    input_series:
      - {series: 'up{job="peakbox",instance="a"}', values: 1x60}
      - {series: 'up{job="peakbox",instance="b"}', values: 1x20 0x2 1x36}
      - {series: 'peakbox_model_info{instance="a",model="m",revision="1"}', values: 1x60}
      - {series: 'peakbox_model_info{instance="b",model="m",revision="0"}', values: 1x20 0x39}
      - {series: 'peakbox_model_info{instance="b",model="m",revision="1"}', values: _x25 1x35}
      - {series: 'peakbox_model_load_failed{instance="a",model="m"}', values: 0x30 1x2 0x26}
      - {series: 'peakbox_requests_total{instance="a",route="/v1/detect",status="200"}', values: 0+1000x60}
      - {series: 'peakbox_requests_total{instance="a",route="/v1/detect",status="400"}', values: 0+500x60}
      - {series: 'peakbox_requests_total{instance="a",route="/v1/detect",status="429"}', values: 0+5x60}
      - {series: 'peakbox_requests_total{instance="a",route="/v1/detect",status="500"}', values: 0+5x60}
      - {series: 'peakbox_requests_total{instance="b",route="/readyz",status="503"}', values: 0+99x20 0+99x39}
      - {series: 'peakbox_stage_seconds_bucket{model="m",stage="queue",le="5.0"}', values: 0+97x60}
      - {series: 'peakbox_stage_seconds_bucket{model="m",stage="queue",le="10.0"}', values: 0+100x60}
      - {series: 'peakbox_stage_seconds_bucket{model="m",stage="queue",le="+Inf"}', values: 0+100x60}
      - {series: 'peakbox_process_restarts_total{instance="a",process="engine"}', values: 1x60}
    promql_expr_test:
      - expr: &fired count by (alertname) (count_over_time(ALERTS{alertstate="firing"}[1h]))
        eval_time: 1h
        exp_samples: []

  - name: every server has left the DNS
    interval: 1m
    input_series:
      - {series: 'up{job="peakbox",instance="a"}', values: 1x5 stale}
    promql_expr_test:
      - expr: *fired
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="PeakboxDown"}', value: 1}

  - name: one server is down, one never loads, one restarts, one loses an engine, and files are broken or differ
    interval: 1m
    input_series:
      - {series: 'up{job="peakbox",instance="a"}', values: 0x60}
      - {series: 'up{job="peakbox",instance="b"}', values: 1x60}
      - {series: 'up{job="peakbox",instance="c"}', values: 1x60}
      - {series: 'peakbox_model_info{instance="c",model="m",revision="1"}', values: 1x60}
      - {series: 'peakbox_model_info{instance="d",model="m",revision="2"}', values: 1x60}
      - {series: 'peakbox_model_load_failed{instance="c",model="m"}', values: 1x60}
      - {series: 'peakbox_requests_total{instance="d",route="/readyz",status="200"}', values: 6+6x4 6+6x4 6+6x4 6+6x45}
      - {series: 'peakbox_process_restarts_total{instance="c",process="engine"}', values: 0x30 1x29}
    promql_expr_test:
      - expr: *fired
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="PeakboxServerDown"}', value: 1}
          - {labels: '{alertname="PeakboxNotReady"}', value: 1}
          - {labels: '{alertname="PeakboxRestarting"}', value: 1}
          - {labels: '{alertname="PeakboxProcessDied"}', value: 1}
          - {labels: '{alertname="PeakboxModelLoadFailed"}', value: 1}
          - {labels: '{alertname="PeakboxRevisionsDiffer"}', value: 1}

  - name: overload of one model, which the many probes and another model must not hide
    interval: 1m
    input_series:
      - {series: 'up{job="peakbox",instance="a"}', values: 1x20}
      - {series: 'peakbox_model_info{instance="a",model="m",revision="1"}', values: 1x20}
      - {series: 'peakbox_requests_total{route="/readyz",status="200"}', values: 0+9000x20}
      - {series: 'peakbox_requests_total{model="busy",route="/v1/detect",status="200"}', values: 0+9000x20}
      - {series: 'peakbox_requests_total{model="m",route="/v1/detect",status="200"}', values: 0+90x20}
      - {series: 'peakbox_requests_total{model="m",route="/v1/detect",status="429"}', values: 0+8x20}
      - {series: 'peakbox_requests_total{model="m",route="/v1/detect",status="504"}', values: 0+2x20}
      - {series: 'peakbox_stage_seconds_bucket{model="m",stage="queue",le="5.0"}', values: 0+90x20}
      - {series: 'peakbox_stage_seconds_bucket{model="m",stage="queue",le="10.0"}', values: 0+100x20}
      - {series: 'peakbox_stage_seconds_bucket{model="m",stage="queue",le="+Inf"}', values: 0+100x20}
    promql_expr_test:
      - expr: *fired
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="PeakboxErrors"}', value: 1}
          - {labels: '{alertname="PeakboxOverloaded"}', value: 1}
          - {labels: '{alertname="PeakboxSlow"}', value: 1}
