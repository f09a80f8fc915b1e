"""The reference of metrics, alerts and health fields."""

import re
from pathlib import Path

import yaml

from tasks.monitoring import metrics
from workers.bootstrap import registry_of
from workers.http.routes.probes import Answer
from workers.settings import Settings

PAGE = "metrics.md"
RULES = Path(__file__).parents[2] / "deploy/prometheus/rules.yml"
TEMPLATE = """# Metrics, alerts and health

[Monitoring](../how-to/monitoring.md) explains how to use these.

## Metrics

Counters are stored in PostgreSQL, so they survive restarts. A metric whose source is unavailable is left out of the
scrape. Event types that no module declares share the label `event_type="other"`.

| Metric | Type | Labels | Meaning |
|---|---|---|---|
{metrics}

## Alerts

The rules are in `deploy/prometheus/rules.yml`. Each name links to its entry in the runbook.

| Alert | Severity | Fires after | Meaning |
|---|---|---|---|
{alerts}

## Health fields

These are the fields of `GET /health`. A field is `null` if its source is unavailable or switched off.

| Field | Meaning |
|---|---|
{health}
"""


def render() -> str:
    return TEMPLATE.format(metrics=_table(_metrics()), alerts=_table(_alerts()), health=_table(_health_fields()))


def _table(rows) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


def _listed(names) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _metrics():
    for name, (labels, meaning) in metrics.declared(registry_of(Settings.model_construct())).items():
        kind = metrics.family(name, labels, meaning).type
        yield f"`projection_{name}`", kind, _listed(labels), re.sub(r"\b[A-Z]+_\w+", r"`\g<0>`", meaning)


def _alerts():
    for group in yaml.safe_load(RULES.read_text())["groups"]:
        for rule in group["rules"]:
            link = rule["annotations"]["runbook"].replace("docs/", "../")
            summary = re.sub(r"{{ \$labels\.(\w+) }}", lambda label: label[1].upper(), rule["annotations"]["summary"])
            yield f"[`{rule['alert']}`]({link})", rule["labels"]["severity"], rule.get("for", "0m"), summary


def _health_fields():
    schema = Answer.model_json_schema()
    for name, field in schema["properties"].items():
        nested = [schema["$defs"][kind]["properties"] for kind in re.findall(r"#/\$defs/(\w+)", str(field))]
        sentences = [field.get("description"), *(f"Fields: {_listed(names)}." for names in nested)]
        yield f"`{name}`", " ".join(filter(None, sentences))
