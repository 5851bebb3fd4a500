from django.test import TestCase

from pgtasks.django import app
from pgtasks.testing import drain
from shop.models import Invoice


class OrderTests(TestCase):
    def test_an_order_gets_an_invoice(self):
        self.client.post("/orders/lamp")
        drain(app)
        self.assertEqual(Invoice.objects.get().order.item, "lamp")
