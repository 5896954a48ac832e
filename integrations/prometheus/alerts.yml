# Alert rules for dbguard. docs/operating.md has a runbook for each.
groups:
  - name: dbguard
    rules:
      - alert: DbguardCriticalRouteWaiting
        expr: |
          (
            1 - sum by (guard, engine, lane) (rate(dbguard_acquire_seconds_bucket{le="0.25"}[2m]))
              / sum by (guard, engine, lane) (rate(dbguard_acquire_seconds_count[2m])) > 0.01
            or sum by (guard, engine, lane) (min_over_time(dbguard_connections_waiting[1m])) > 0
          )
          and on (guard, engine, lane) dbguard_lane_info{tier="critical"} == 1
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.lane }} is critical, and waits for connections"

      - alert: DbguardCriticalRouteRefused
        expr: |
          sum by (guard, route) (rate(dbguard_requests_total{outcome="refused"}[2m]))
            / sum by (guard, route) (rate(dbguard_requests_total[2m])) > 0.01
          and on (guard, route)
            label_replace(dbguard_lane_info{tier="critical"} == 1, "route", "$1", "lane", "(.*)")
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.route }} is critical, and is being refused"

      - alert: DbguardOverload
        expr: max by (guard, kind) (avg_over_time(dbguard_diagnosis{kind!~"degraded|unreachable|lag"}[2m])) > 0.5
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The database is overloaded, and the cause is of the kind {{ $labels.kind }}"

      - alert: DbguardDatabaseUnreachable
        expr: max by (guard, engine) (dbguard_breaker_state{lane="", engine!="redis"}) > 0
        for: 30s
        labels: {severity: page}
        annotations:
          summary: "Database {{ $labels.engine }} cannot be reached"

      - alert: DbguardRouteDegraded
        expr: |
          sum by (guard, route) (rate(dbguard_requests_total{outcome=~"stale|fallback|refused"}[2m]))
            / sum by (guard, route) (rate(dbguard_requests_total[2m])) > 0.05
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the answers of {{ $labels.route }} are degraded"

      - alert: DbguardLaneBreakerOpen
        expr: max by (guard, engine, lane) (avg_over_time(dbguard_breaker_state{lane!=""}[2m])) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The breaker of {{ $labels.lane }} keeps opening"

      - alert: DbguardConnectionsNotReturned
        expr: |
          sum by (guard, engine, lane) (min_over_time(dbguard_connections_held[5m]))
            > on (guard, engine) group_left sum by (guard, engine) (dbguard_capacity) / 3
          unless sum by (guard, engine, lane) (increase(dbguard_hold_seconds_count[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.lane }} holds a third of the pool, and returns nothing"

      - alert: DbguardReplicaLagging
        expr: |
          max by (guard, engine) (dbguard_replica_lag_seconds)
            > 2 * max by (guard, engine) (dbguard_replica_max_lag_seconds)
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Replica {{ $labels.engine }} is over twice max_lag behind"

      - alert: DbguardRedisAway
        expr: max by (guard) (dbguard_breaker_state{engine="redis"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Redis is away, so jobs are skipped and each worker caches alone"

      - alert: DbguardJobOverran
        expr: sum by (guard, job_name) (increase(dbguard_job_overruns_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A run of {{ $labels.job_name }} outlasted its period"

      - alert: DbguardJobNotSucceeding
        expr: |
          min by (guard, job_name) (dbguard_job_success_age_seconds)
            > 3 * max by (guard, job_name) (dbguard_job_period_seconds)
          or sum by (guard, job_name) (increase(dbguard_job_runs_total{outcome="failed"}[1h])) > 0
            unless sum by (guard, job_name) (increase(dbguard_job_runs_total{outcome="succeeded"}[1h])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} has stopped succeeding"
