"""Google Pub/Sub."""

import os

# No channel is used across a fork, and gRPC's fork handlers can crash a child that is only about to exec.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "false")
