groups:
  - name: rigd
    rules:
      - alert: RigdDown
        expr: up{job="rigd"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "rigd on {{ $labels.instance }} does not answer"}
      - alert: RigdCheckFails
        expr: rigd_health_finding == 2
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.check }} fails on {{ $labels.bus_id }}; see rigctl health"}
      - alert: RigdCheckWarns
        expr: rigd_health_finding == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.check }} warns on {{ $labels.bus_id }}; see rigctl health"}
      - alert: RigdCircuitOverBudget
        expr: rigd_circuit_draw_watts > rigd_circuit_budget_watts
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "circuit {{ $labels.name }} carries more than its budget"}
      - alert: RigdCapNotHeld
        expr: rigd_gpu_cap_held == 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "the cap of {{ $labels.name }} does not hold; see rigctl power"}
      - alert: RigdJobStalled
        expr: rigd_job_stalled == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "job {{ $labels.job_id }} makes no steps; see rigctl show"}
