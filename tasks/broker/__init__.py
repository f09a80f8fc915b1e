"""What the service keeps in Redis beside Celery's queues. All of it may be lost."""
