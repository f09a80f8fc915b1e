"""`projections serve`."""

import click

from workers.http.server import run_server


@click.command()
@click.option("--listener", type=int, hidden=True, help="The file descriptor of a socket that is already listening.")
def serve(listener: int | None) -> None:
    """Serve health, metrics, the API and the console on BIND_HOST:METRICS_PORT, until SIGTERM or Ctrl-C.

    Without API_TOKEN or TOKEN_SECRETS it listens only on loopback.
    """
    run_server(listener)
