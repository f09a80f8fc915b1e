# One target is enough: the API server reports the whole fleet.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

scrape_configs:
  - job_name: projections
    static_configs:
      - targets: ["api:9092"]
