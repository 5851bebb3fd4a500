from django.db import transaction
from django.http import JsonResponse
from django.urls import path
from django.views.decorators.http import require_POST

from shop.models import Order
from shop.tasks import write_invoice


@require_POST
@transaction.atomic
def create_order(request, item):
    order = Order.objects.create(item=item)
    write_invoice.enqueue(order.id)
    return JsonResponse({"order": order.id})


urlpatterns = [path("orders/<item>", create_order)]
