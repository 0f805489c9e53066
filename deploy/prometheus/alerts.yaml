# Load with `rule_files`. The rules expect one Prometheus job per deployment, which scrapes each of its gateways.
# Every gateway repeats the deployment's own series (queue, workers, KV), so those are taken with `max`, not summed.
groups:
  - name: tandem
    rules:
      - alert: TandemCannotAnswer
        expr: max by (job) (tandem_ready) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No gateway has a ready worker. `tandem status` says what each worker waits for.
      - alert: TandemModelCannotAnswer
        # A model that has been removed, and is finishing its streams, still has ready workers.
        expr: |
          max by (job, model) (tandem_model_ready) == 0
            unless max by (job, model) (tandem_model_workers{state="ready"}) > 0
            and on (job) max by (job) (tandem_ready) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Model {{ $labels.model }} has no ready worker, though another has. `tandem status` says why.
      - alert: TandemIsGone
        expr: count by (job) (last_over_time(tandem_ready[1h])) unless count by (job) (tandem_ready)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway can be scraped.
      - alert: TandemRequestsFail
        expr: |
          sum by (job) (rate(tandem_requests_total{code=~"INTERNAL|UNAVAILABLE"}[5m]))
            / sum by (job) (rate(tandem_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of requests fail through no fault of their clients.
      - alert: TandemQueueIsFull
        expr: sum by (job) (rate(tandem_requests_total{code="RESOURCE_EXHAUSTED"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests are being turned away. Raise max_workers, or add nodes.
      - alert: TandemWorkersKeepDying
        expr: max by (job) (increase(tandem_workers_lost_total[30m])) > 3
        labels: {severity: warning}
        annotations:
          summary: More than three workers were lost in half an hour. The gateways' logs say how.
      - alert: TandemWorkerIsRefused
        expr: max by (job) (tandem_workers{state="refused"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A node has another release of Tandem or of a plugin, so its worker gets no requests.
      - alert: TandemFirstTokenIsSlow
        expr: histogram_quantile(0.95, sum by (job, le) (rate(tandem_time_to_first_token_seconds_bucket[10m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty waits over 10 s for its first token.
      - alert: TandemKvPoolIsTooSmall
        expr: max by (job) (rate(tandem_worker_preemptions_total[10m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests keep losing their KV blocks to each other. Lower max_sequences, or give workers memory.
