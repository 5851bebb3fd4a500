from django.db import models


class Order(models.Model):
    id = models.BigAutoField(primary_key=True)
    item = models.TextField()


class Invoice(models.Model):
    id = models.BigAutoField(primary_key=True)
    order = models.ForeignKey(Order, on_delete=models.CASCADE)
