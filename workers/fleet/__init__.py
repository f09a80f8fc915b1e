"""What the Celery workers and beat need around them, and how other processes send to them."""
