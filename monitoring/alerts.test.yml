# promtool test rules monitoring/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a busy cluster with short upsets raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="gpupower"}', values: 1 0 1x90}
      - {series: 'gpupower_domain_limit_watts{domain="rack1"}', values: 7000x90}
      - {series: 'gpupower_domain_charge_watts{domain="rack1"}', values: 7000 9000 9000 7000x90}
      - {series: 'gpupower_domain_draw_watts{domain="rack1"}', values: 7000 8000 7000x90}
      - {series: 'gpupower_domain_charge_watts{domain="unlimited"}', values: 9000x90}
      - {series: gpupower_starved_jobs, values: 1x8 0x80}
      - {series: gpupower_silent_nodes, values: 1x3 0x90}
      - {series: gpupower_faulty_nodes, values: 1x3 0x90}
      - {series: 'gpupower_mode{mode="observe"}', values: 1x90}
      - {series: 'gpupower_mode{mode="pause"}', values: 0x90}
      - {series: 'gpupower_hook_duration_seconds_bucket{hook="prolog",le="2.5"}', values: 0+99x90}
      - {series: 'gpupower_hook_duration_seconds_bucket{hook="prolog",le="5"}', values: 0+100x90}
      - {series: 'gpupower_hook_duration_seconds_bucket{hook="prolog",le="+Inf"}', values: 0+100x90}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[2h])
        eval_time: 80m
        exp_samples: []

  - name: a server that Prometheus does not even look for
    alert_rule_test:
      - alertname: GpupowerServerDown
        eval_time: 3m
        exp_alerts: &server_down
          - exp_labels: {severity: critical, job: gpupower}
            exp_annotations:
              summary: gpupowerd does not answer
              description: Jobs still run, but no GPU inside a budget can rise. Read gpupowerd's log.

  - name: a failover raises nothing, and a lasting lack of a leader does
    interval: 1m
    input_series:
      - {series: 'gpupower_leader{instance="ctl1"}', values: 1 0x10}
      - {series: 'gpupower_leader{instance="ctl2"}', values: 0 1x4 0x5}
    alert_rule_test:
      - {alertname: GpupowerNoLeader, eval_time: 4m, exp_alerts: []}
      - alertname: GpupowerNoLeader
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No gpupowerd leads
              description: Jobs still run, but no GPU inside a budget can rise. Check that MariaDB answers.

  - name: lasting trouble raises each alert
    interval: 1m
    input_series:
      - {series: 'up{job="gpupower"}', values: 0x90}
      - {series: 'gpupower_domain_limit_watts{domain="rack1"}', values: 7000x90}
      - {series: 'gpupower_domain_charge_watts{domain="rack1"}', values: 8500x90}
      - {series: 'gpupower_domain_draw_watts{domain="rack1"}', values: 7200x90}
      - {series: 'gpupower_domain_limit_watts{domain="rack2"}', values: 9000x90}
      - {series: 'gpupower_domain_charge_watts{domain="rack2"}', values: 8500x90}
      - {series: 'gpupower_domain_draw_watts{domain="rack2"}', values: 7200x90}
      - {series: gpupower_starved_jobs, values: 2x90}
      - {series: gpupower_silent_nodes, values: 3x90}
      - {series: gpupower_faulty_nodes, values: 1x90}
      - {series: 'gpupower_mode{mode="pause"}', values: 1x90}
      - {series: 'gpupower_hook_duration_seconds_bucket{hook="prolog",le="2.5"}', values: 0+90x90}
      - {series: 'gpupower_hook_duration_seconds_bucket{hook="prolog",le="5"}', values: 0+100x90}
      - {series: 'gpupower_hook_duration_seconds_bucket{hook="prolog",le="+Inf"}', values: 0+100x90}
    alert_rule_test:
      - {alertname: GpupowerServerDown, eval_time: 2m, exp_alerts: *server_down}
      - alertname: GpupowerDomainDrawOverLimit
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, domain: rack1}
            exp_annotations:
              summary: rack1 draws more than its limit
              description: It draws 7.2kW. Run `gpupower status`.
      - alertname: GpupowerDomainChargeOverLimit
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, domain: rack1}
            exp_annotations:
              summary: rack1 could draw more than its limit
              description: Its GPUs' limits allow 1.5kW too much. Run `gpupower status`.
      - alertname: GpupowerJobsStarved
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Jobs run beneath their floors
              description: "Starved jobs: 2. `gpupower status` names them and the full domains."
      - alertname: GpupowerNodesSilent
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Agents have stopped reporting
              description: "Silent nodes: 3. They keep their last charge. `gpupower status` names them."
      - alertname: GpupowerNodesFaulty
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: GPUs cannot be read or set
              description: "Faulty nodes: 1. `gpupower status` gives each one's fault."
      - alertname: GpupowerHooksSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, hook: prolog}
            exp_annotations:
              summary: The prolog hook holds up jobs
              description: One run in 20 takes over 2.5 s. Run `gpupower doctor` on a node.
      - alertname: GpupowerNotEnforcing
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: warning, mode: pause}
            exp_annotations:
              summary: gpupower has been in pause mode for an hour
              description: No budget is enforced. `gpupower mode enforce` ends it.

  - name: a job is reported once its GPUs have been idle for a whole hour
    interval: 1m
    input_series:
      - {series: 'gpupower_job_idle_gpus{job_id="7",user="alice"}', values: 4x70}
      - {series: 'gpupower_job_idle_gpus{job_id="8",user="bob"}', values: 1x30 stale 1x40}
    alert_rule_test:
      - {alertname: GpupowerJobIdle, eval_time: 59m, exp_alerts: []}
      - alertname: GpupowerJobIdle
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: info, job_id: "7", user: alice}
            exp_annotations:
              summary: Job 7 of alice has left GPUs idle for an hour
              description: "Idle GPUs: 4. `gpupower jobs --idle` lists the jobs that hardly use theirs."

  - name: one reading over the limit is an alert, and so is a meter that stays broken
    interval: 1m
    input_series:
      - {series: 'gpupower_domain_limit_watts{domain="rack1"}', values: 7000x10}
      - {series: 'gpupower_meter_watts{domain="rack1"}', values: 7000 7500 6000x8}
      - {series: 'gpupower_meter_failing{domain="rack2"}', values: 1x10}
    alert_rule_test:
      - alertname: GpupowerMeterOverLimit
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, domain: rack1}
            exp_annotations:
              summary: The meter of rack1 reads more than its limit
              description: It reads 7.5kW. The GPUs make room as far as they can. Run `gpupower status`.
      - {alertname: GpupowerMeterOverLimit, eval_time: 2m, exp_alerts: []}
      - alertname: GpupowerMeterFailing
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, domain: rack2}
            exp_annotations:
              summary: The meter of rack2 cannot be used
              description: New load there goes unnoticed. `gpupower status` gives the cause.
