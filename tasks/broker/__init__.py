"""What the service keeps in Redis beside Celery's queues. Losing it loses no event."""
