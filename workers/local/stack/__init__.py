"""The local stack: PostgreSQL, Redis and the service's own processes, as children of one command."""
