# promtool test rules alerts_test.yml
# Each case also has series that must not fire.
rule_files: [alerts.yml]
evaluation_interval: 30s
tests:
  - interval: 30s
    input_series:
      - {series: 'dbguard_lane_info{guard="g",engine="db",lane="POST /orders",tier="critical"}', values: 1x20}
      - {series: 'dbguard_acquire_seconds_count{guard="g",engine="db",lane="POST /orders"}', values: 0+100x20}
      - {series: 'dbguard_acquire_seconds_bucket{guard="g",engine="db",lane="POST /orders",le="0.25"}', values: 0+100x10 1050+50x9}
      - {series: 'dbguard_lane_info{guard="g",engine="db",lane="POST /pay",tier="critical"}', values: 1x20}
      - {series: 'dbguard_connections_waiting{guard="g",engine="db",lane="POST /pay"}', values: 0x10 4x9}
      - {series: 'dbguard_lane_info{guard="g",engine="db",lane="GET /report",tier="normal"}', values: 1x20}
      - {series: 'dbguard_connections_waiting{guard="g",engine="db",lane="GET /report"}', values: 9x20}
    alert_rule_test:
      - {eval_time: 5m, alertname: DbguardCriticalRouteWaiting}
      - eval_time: 9m
        alertname: DbguardCriticalRouteWaiting
        exp_alerts:
          - exp_labels: {severity: page, guard: g, engine: db, lane: POST /orders}
            exp_annotations: {summary: "POST /orders is critical, and waits for connections"}
          - exp_labels: {severity: page, guard: g, engine: db, lane: POST /pay}
            exp_annotations: {summary: "POST /pay is critical, and waits for connections"}

  - interval: 30s
    input_series:
      - {series: 'dbguard_breaker_state{guard="g",engine="db"}', values: 0x10 2 1 2x10}
      - {series: 'dbguard_breaker_state{guard="g",engine="redis"}', values: 2x22}
      - {series: 'dbguard_breaker_state{guard="g",engine="db",lane="GET /a"}', values: 2 1 0 2x19}
      - {series: 'dbguard_breaker_state{guard="g",engine="db",lane="GET /b"}', values: 0x5 2 0x15}
    alert_rule_test:
      - {eval_time: 5m, alertname: DbguardDatabaseUnreachable}
      - eval_time: 6m
        alertname: DbguardDatabaseUnreachable
        exp_alerts:
          - exp_labels: {severity: page, guard: g, engine: db}
            exp_annotations: {summary: Database db cannot be reached}
      - {eval_time: 1m, alertname: DbguardRedisAway}
      - eval_time: 3m
        alertname: DbguardRedisAway
        exp_alerts:
          - exp_labels: {severity: warning, guard: g}
            exp_annotations: {summary: "Redis is away, so jobs are skipped and each worker caches alone"}
      - eval_time: 8m
        alertname: DbguardLaneBreakerOpen
        exp_alerts:
          - exp_labels: {severity: warning, guard: g, engine: db, lane: GET /a}
            exp_annotations: {summary: The breaker of GET /a keeps opening}

  - interval: 30s
    input_series:
      - {series: 'dbguard_requests_total{guard="g",route="GET /a",outcome="hit"}', values: 0+90x10}
      - {series: 'dbguard_requests_total{guard="g",route="GET /a",outcome="stale"}', values: 0+10x10}
      - {series: 'dbguard_requests_total{guard="g",route="GET /b",outcome="served"}', values: 0+99x10}
      - {series: 'dbguard_requests_total{guard="g",route="GET /b",outcome="refused"}', values: 0+1x10}
    alert_rule_test:
      - eval_time: 4m
        alertname: DbguardRouteDegraded
        exp_alerts:
          - exp_labels: {severity: warning, guard: g, route: GET /a}
            exp_annotations: {summary: Over 5% of the answers of GET /a are degraded}

  - interval: 1m
    input_series:
      - {series: 'dbguard_capacity{guard="g",engine="db"}', values: 10x12}
      - {series: 'dbguard_connections_held{guard="g",engine="db",lane="GET /leak"}', values: 4x12}
      - {series: 'dbguard_connections_held{guard="g",engine="db",lane="GET /busy"}', values: 4x12}
      - {series: 'dbguard_hold_seconds_count{guard="g",engine="db",lane="GET /busy"}', values: 0+9x12}
      - {series: 'dbguard_connections_held{guard="g",engine="db",lane="background"}', values: 1x12}
    alert_rule_test:
      - eval_time: 11m
        alertname: DbguardConnectionsNotReturned
        exp_alerts:
          - exp_labels: {severity: warning, guard: g, engine: db, lane: GET /leak}
            exp_annotations: {summary: "GET /leak holds a third of the pool, and returns nothing"}

  - interval: 1m
    input_series:
      - {series: 'dbguard_job_overruns_total{guard="g",job_name="slow"}', values: 0x5 1x10}
      - {series: 'dbguard_job_period_seconds{guard="g",job_name="slow"}', values: 60x15}
      - {series: 'dbguard_job_success_age_seconds{guard="g",job_name="slow"}', values: 0+60x15}
      - {series: 'dbguard_job_overruns_total{guard="g",job_name="fine"}', values: 0x15}
      - {series: 'dbguard_job_period_seconds{guard="g",job_name="fine"}', values: 60x15}
      - {series: 'dbguard_job_success_age_seconds{guard="g",job_name="fine"}', values: 30x15}
      - {series: 'dbguard_job_runs_total{guard="g",job_name="fine",outcome="failed"}', values: 0 1x14}
      - {series: 'dbguard_job_runs_total{guard="g",job_name="fine",outcome="succeeded"}', values: 0+1x15}
      - {series: 'dbguard_job_runs_total{guard="g",job_name="cron",outcome="failed"}', values: 0+1x15}
    alert_rule_test:
      - {eval_time: 4m, alertname: DbguardJobOverran}
      - eval_time: 8m
        alertname: DbguardJobOverran
        exp_alerts:
          - exp_labels: {severity: warning, guard: g, job_name: slow}
            exp_annotations: {summary: A run of slow outlasted its period}
      - eval_time: 12m
        alertname: DbguardJobNotSucceeding
        exp_alerts:
          - exp_labels: {severity: warning, guard: g, job_name: slow}
            exp_annotations: {summary: slow has stopped succeeding}
          - exp_labels: {severity: warning, guard: g, job_name: cron}
            exp_annotations: {summary: cron has stopped succeeding}

  - interval: 30s
    input_series:
      - {series: 'dbguard_lane_info{guard="g",engine="db",lane="POST /orders",tier="critical"}', values: 1x20}
      - {series: 'dbguard_requests_total{guard="g",route="POST /orders",outcome="served"}', values: 0+100x20}
      - {series: 'dbguard_requests_total{guard="g",route="POST /orders",outcome="refused"}', values: 0x10 10+10x9}
      - {series: 'dbguard_lane_info{guard="g",engine="db",lane="GET /report",tier="normal"}', values: 1x20}
      - {series: 'dbguard_requests_total{guard="g",route="GET /report",outcome="refused"}', values: 0+100x20}
      - {series: 'dbguard_diagnosis{guard="g",kind="lock"}', values: 0x10 1x9}
      - {series: 'dbguard_diagnosis{guard="g",kind="caller"}', values: 0x14 1 0x4}
      - {series: 'dbguard_diagnosis{guard="g",kind="degraded"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 5m, alertname: DbguardCriticalRouteRefused}
      - {eval_time: 5m, alertname: DbguardOverload}
      - eval_time: 9m
        alertname: DbguardCriticalRouteRefused
        exp_alerts:
          - exp_labels: {severity: page, guard: g, route: POST /orders}
            exp_annotations: {summary: "POST /orders is critical, and is being refused"}
      - eval_time: 9m
        alertname: DbguardOverload
        exp_alerts:
          - exp_labels: {severity: warning, guard: g, kind: lock}
            exp_annotations: {summary: "The database is overloaded, and the cause is of the kind lock"}

  - interval: 30s
    input_series:
      - {series: 'dbguard_replica_lag_seconds{guard="g",engine="far"}', values: 0x10 15+30x9}
      - {series: 'dbguard_replica_max_lag_seconds{guard="g",engine="far"}', values: 5x20}
      - {series: 'dbguard_replica_lag_seconds{guard="g",engine="paced"}', values: 6x20}
      - {series: 'dbguard_replica_max_lag_seconds{guard="g",engine="paced"}', values: 5x20}
    alert_rule_test:
      - {eval_time: 5m, alertname: DbguardReplicaLagging}
      - eval_time: 9m
        alertname: DbguardReplicaLagging
        exp_alerts:
          - exp_labels: {severity: warning, guard: g, engine: far}
            exp_annotations: {summary: Replica far is over twice max_lag behind}
