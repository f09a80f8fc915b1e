"""Invalidating an application's Redis cache when a user's rows change."""
