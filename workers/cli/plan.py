"""`projections plan`."""

from collections.abc import Iterator

import click

from models.quantities import counted
from tasks.deploy.plan import Plan, ProjectorPlan
from tasks.deploy.plan import plan as make_plan
from workers import bootstrap
from workers.cli.output import json_option, print_result, printable, shown


@click.command()
@click.option("--all", "everything", is_flag=True, help="Fold every key, instead of a sample of about 20,000 events.")
@json_option
def plan(everything: bool, as_json: bool) -> None:
    """Show what deploying this code would do: the schema changes, the rebuilds, and the rows that would differ.

    It writes nothing, so it also works on a replica. The exit status is 1 if the deploy would be refused, if an event
    would fail, or if rows would differ and no rebuild would start.
    """
    found = make_plan(bootstrap.service(), everything=everything)
    print_result(found, "\n".join(map(printable, _lines(found))), as_json)
    wrong = any(one.failing_keys or one.leaves_wrong_rows for one in found.planned.values())
    raise click.exceptions.Exit(bool(found.obstacles or wrong))


def _lines(found: Plan) -> Iterator[str]:
    yield "schema:" if found.schema else "schema: no change"
    yield from (f"  {change}" for change in found.schema)
    if found.left_behind:
        yield "left behind:"
        yield from (f"  {name}" for name in found.left_behind)
    for name, one in found.planned.items():
        done, unit, fate = (
            ("computed", "source row", "fail") if name in found.derived else ("folded", "key", "be parked")
        )
        folded = f"{done} {'all' if one.whole else 'a sample of'} {counted(one.keys, unit)}"
        rows = list(_of_projector(one, f"{counted(one.failing_keys, unit)} would {fate}"))
        yield f"{name}: {f'a rebuild starts, as {one.rebuild}' if one.rebuild else 'no rebuild'}; {folded}"
        yield from rows or ["  no row differs"]
        if one.changing_inputs:
            yield f"  that is from the present rows of {', '.join(one.changing_inputs)}, which this deploy recomputes"
        if one.leaves_wrong_rows:
            yield "  the stored rows will stay as they are; raise its version to have them rebuilt"
    yield from (f"obstacle: {obstacle}" for obstacle in found.obstacles)


def _of_projector(one: ProjectorPlan, failing: str) -> Iterator[str]:
    for name, table in one.tables.items():
        if table.examples:
            yield f"  {name}: {table.appear:,} appear, {table.change:,} change, {table.go:,} go"
        for example in table.examples:
            columns = [
                f"{column} {shown(it['stored'])} -> {shown(it['expected'])}"
                for column, it in example["columns"].items()
            ]
            yield f"    {shown(list(example['key'].values()))}: {'; '.join(columns) or example['kind']}"
    if one.failing_keys:
        yield f"  {failing}"
    for it in one.failures:
        where = f", row {shown(it['key'])}" if "key" in it else f", event {it['event_id']}" if it["event_id"] else ""
        yield f"    {it['ordering_key']}{where}: {it['error']}"
