from django.conf import settings
from django.db import models


class Product(models.Model):
    name = models.TextField()
    cents = models.PositiveIntegerField()
    stock = models.PositiveIntegerField()


class Order(models.Model):
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE)
    product = models.ForeignKey(Product, models.PROTECT)


class Wallet(models.Model):
    """A read model. The service creates and writes its table, and the app only reads it."""

    user_id = models.TextField(primary_key=True)
    points = models.BigIntegerField()

    class Meta:
        managed = False
        db_table = "wallets"
