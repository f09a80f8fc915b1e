"""Keeping rows up to date: checkpoints, lanes, parking, refold and the outbox."""
