"""The Celery workers, beat and Flower, and how other processes send them tasks."""
