# Prometheus alert rules for gpupower. They expect the scrape job to be named "gpupower".
groups:
  - name: gpupower
    rules:
      - alert: GpupowerServerDown
        expr: up{job="gpupower"} == 0 or absent(up{job="gpupower"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: gpupowerd does not answer
          description: Jobs still run, but no GPU inside a budget can rise. Read gpupowerd's log.

      - alert: GpupowerNoLeader
        expr: max(gpupower_leader) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No gpupowerd leads
          description: Jobs still run, but no GPU inside a budget can rise. Check that MariaDB answers.

      - alert: GpupowerDomainDrawOverLimit
        expr: gpupower_domain_draw_watts > gpupower_domain_limit_watts
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.domain }} draws more than its limit"
          description: It draws {{ $value | humanize }}W. Run `gpupower status`.

      - alert: GpupowerDomainChargeOverLimit
        expr: gpupower_domain_charge_watts - gpupower_domain_limit_watts > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.domain }} could draw more than its limit"
          description: Its GPUs' limits allow {{ $value | humanize }}W too much. Run `gpupower status`.

      - alert: GpupowerMeterOverLimit
        expr: gpupower_meter_watts > gpupower_domain_limit_watts
        labels: {severity: critical}
        annotations:
          summary: "The meter of {{ $labels.domain }} reads more than its limit"
          description: It reads {{ $value | humanize }}W. The GPUs make room as far as they can. Run `gpupower status`.

      - alert: GpupowerMeterFailing
        expr: gpupower_meter_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The meter of {{ $labels.domain }} cannot be used"
          description: New load there goes unnoticed. `gpupower status` gives the cause.

      - alert: GpupowerJobsStarved
        expr: gpupower_starved_jobs > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Jobs run beneath their floors
          description: "Starved jobs: {{ $value }}. `gpupower status` names them and the full domains."

      # These two count nodes, so that a lost switch makes one alert and not a thousand.
      - alert: GpupowerNodesSilent
        expr: gpupower_silent_nodes > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Agents have stopped reporting
          description: "Silent nodes: {{ $value }}. They keep their last charge. `gpupower status` names them."

      - alert: GpupowerNodesFaulty
        expr: gpupower_faulty_nodes > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: GPUs cannot be read or set
          description: "Faulty nodes: {{ $value }}. `gpupower status` gives each one's fault."

      - alert: GpupowerHooksSlow
        expr: |
          histogram_quantile(0.95, sum by (instance, hook, le) (rate(gpupower_hook_duration_seconds_bucket[10m]))) > 2.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.hook }} hook holds up jobs
          description: One run in 20 takes over 2.5 s. Run `gpupower doctor` on a node.

      - alert: GpupowerNotEnforcing
        expr: gpupower_mode{mode=~"pause|restore"} == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: gpupower has been in {{ $labels.mode }} mode for an hour
          description: No budget is enforced. `gpupower mode enforce` ends it.

      - alert: GpupowerJobIdle
        expr: gpupower_job_idle_gpus > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: Job {{ $labels.job_id }} of {{ $labels.user }} has left GPUs idle for an hour
          description: "Idle GPUs: {{ $value }}. `gpupower jobs --idle` lists the jobs that hardly use theirs."
