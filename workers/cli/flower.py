"""`projections flower`."""

import click

from workers import bootstrap


@click.command()
def flower() -> None:
    """Run Flower on BIND_HOST:FLOWER_PORT, until stopped. Log in as `operator`, with API_TOKEN as the password.

    Without API_TOKEN it has no login, and listens on loopback only.
    """
    from workers.fleet.flower_server import run_flower

    run_flower(bootstrap.service().settings)
