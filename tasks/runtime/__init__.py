"""What every process has: the service with its settings, registry, extensions and wake-ups."""
