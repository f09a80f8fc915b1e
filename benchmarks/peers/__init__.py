"""What a team would run instead, on the same events and into the same tables."""
