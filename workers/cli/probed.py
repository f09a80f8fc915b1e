"""`projections probed`."""

from contextlib import closing
from secrets import token_hex

import click

from workers import bootstrap
from workers.liveness import Probe


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("role", type=click.Choice(["worker", "beat", "bridge"]))
@click.argument("options", metavar="[CELERY OPTION]...", nargs=-1, type=click.UNPROCESSED)
def probed(role: str, options: tuple[str, ...]) -> None:
    """Run a worker, beat or the bridge, and answer GET /livez on BIND_HOST:METRICS_PORT, for a container's probe.

    Any CELERY OPTION is passed on, so `projections probed worker -Q stats` is `celery -A workers worker -Q stats` with
    that port. The answer is 503 while the process starts, and once its main loop has stalled for TIMING__LOOP_STALL. It
    stays 200 during lag and outages.
    """
    if role == "bridge" and options:
        raise click.UsageError("the bridge takes no options")
    with closing(Probe(bootstrap.service())):
        if role == "bridge":
            from workers.bridge import run_bridge

            return run_bridge()
        from celery.bin.celery import celery

        # Containers can share a host name, and Flower would show their workers as one. A later -n replaces this.
        name = ("-n", f"worker-{token_hex(4)}@%h") if role == "worker" else ()
        celery.main(["-A", "workers", "--quiet", role, *name, *options], prog_name="celery")
