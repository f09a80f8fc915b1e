"""Deploying a release: previewing it, migrating the database, and registering its projectors."""
