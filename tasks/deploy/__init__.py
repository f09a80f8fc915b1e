"""What a deploy does: migrate, plan and registration."""
