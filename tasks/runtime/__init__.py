"""What every process has: settings, the registry, extensions, wake-ups, heartbeats and counters."""
