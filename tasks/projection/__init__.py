"""Keeping rows up to date: checkpoints, lanes, the runner, parking, refolds and rollups."""
