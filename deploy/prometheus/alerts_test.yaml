# promtool test rules alerts_test.yaml
rule_files: [alerts.yaml]
tests:
  - name: Every alert fires for the deployment that has its fault, and none for the healthy one
    interval: 1m
    input_series:
      - {series: 'tandem_ready{job="healthy", instance="a"}', values: 1x30}
      - {series: 'tandem_ready{job="healthy", instance="b"}', values: 0x30}
      - {series: 'tandem_requests_total{job="healthy", code="OK"}', values: 0+1000x30}
      - {series: 'tandem_requests_total{job="healthy", code="INTERNAL"}', values: 0+1x30}
      - {series: 'tandem_requests_total{job="healthy", code="INVALID_ARGUMENT"}', values: 0+500x30}
      - {series: 'tandem_requests_total{job="healthy", code="RESOURCE_EXHAUSTED"}', values: 7x30}
      - {series: 'tandem_workers_lost_total{job="healthy"}', values: 0x10 1x20}
      - {series: 'tandem_workers{job="healthy", state="refused"}', values: 0x30}
      - {series: 'tandem_worker_preemptions_total{job="healthy"}', values: 0+1x30}
      - {series: 'tandem_time_to_first_token_seconds_bucket{job="healthy", le="1"}', values: 0+99x30}
      - {series: 'tandem_time_to_first_token_seconds_bucket{job="healthy", le="+Inf"}', values: 0+100x30}
      - {series: 'tandem_ready{job="gone"}', values: 1x5 stale}
      - {series: 'tandem_ready{job="sick"}', values: 0x30}
      - {series: 'tandem_requests_total{job="sick", code="OK"}', values: 0+100x30}
      - {series: 'tandem_requests_total{job="sick", code="UNAVAILABLE"}', values: 0+5x30}
      - {series: 'tandem_requests_total{job="sick", code="RESOURCE_EXHAUSTED"}', values: 0+5x30}
      - {series: 'tandem_workers_lost_total{job="sick"}', values: 0+1x30}
      - {series: 'tandem_workers{job="sick", state="refused"}', values: 1x30}
      - {series: 'tandem_worker_preemptions_total{job="sick"}', values: 0+60x30}
      - {series: 'tandem_time_to_first_token_seconds_bucket{job="sick", le="10"}', values: 0+50x30}
      - {series: 'tandem_time_to_first_token_seconds_bucket{job="sick", le="20"}', values: 0+100x30}
      - {series: 'tandem_time_to_first_token_seconds_bucket{job="sick", le="+Inf"}', values: 0+100x30}
      - {series: 'tandem_model_ready{job="sick", model="chat"}', values: 0x30}
      - {series: 'tandem_model_ready{job="healthy", instance="a", model="chat"}', values: 1x30}
      - {series: 'tandem_model_ready{job="healthy", instance="b", model="chat"}', values: 0x30}
      - {series: 'tandem_model_ready{job="healthy", model="removed"}', values: 0x30}
      - {series: 'tandem_model_workers{job="healthy", model="removed", state="ready"}', values: 1x30}
      - {series: 'tandem_ready{job="half"}', values: 1x30}
      - {series: 'tandem_model_ready{job="half", model="chat"}', values: 1x30}
      - {series: 'tandem_model_ready{job="half", model="small"}', values: 0x30}
      - {series: 'tandem_model_workers{job="half", model="small", state="ready"}', values: 0x30}
    promql_expr_test:
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="TandemIsGone", job="gone"}', value: 1}
          - {labels: '{alertname="TandemCannotAnswer", job="sick"}', value: 1}
          - {labels: '{alertname="TandemModelCannotAnswer", job="half"}', value: 1}
          - {labels: '{alertname="TandemRequestsFail", job="sick"}', value: 1}
          - {labels: '{alertname="TandemQueueIsFull", job="sick"}', value: 1}
          - {labels: '{alertname="TandemWorkersKeepDying", job="sick"}', value: 1}
          - {labels: '{alertname="TandemWorkerIsRefused", job="sick"}', value: 1}
          - {labels: '{alertname="TandemFirstTokenIsSlow", job="sick"}', value: 1}
          - {labels: '{alertname="TandemKvPoolIsTooSmall", job="sick"}', value: 1}
