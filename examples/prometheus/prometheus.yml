# In rigd.toml: [metrics] listen = "127.0.0.1:9835"
scrape_configs:
  - job_name: rigd
    scrape_interval: 15s
    static_configs:
      - targets: ["127.0.0.1:9835"]
rule_files:
  - alerts.yml
