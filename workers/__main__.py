"""`python -m workers` is the `projections` command."""

from workers.cli import main

main(prog_name="projections")
