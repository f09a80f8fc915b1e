import logging
import time

import jwt
import requests
from django.conf import settings
from django.db import IntegrityError, connection, transaction
from django.db.models import F
from django.http import HttpResponse, JsonResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from projections_client import record
from shop.models import Order, Product, Wallet

log = logging.getLogger(__name__)


def home(request):
    wallet = Wallet.objects.filter(user_id=str(request.user.pk)).first()
    return render(request, "home.html", {"points": wallet.points if wallet else 0, "products": Product.objects.all()})


@require_POST
def buy(request, product_id):
    product = get_object_or_404(Product, pk=product_id)
    try:
        with transaction.atomic():
            order = Order.objects.create(user=request.user, product=product)
            placed = {"user_id": request.user.pk, "order_id": order.pk, "cents": product.cents}
            event_id = record(connection, {"event_type": "OrderPlaced", **placed})
            transaction.on_commit(lambda: _wait_for(request.user, event_id))  # Until then the service cannot see it.
            Product.objects.filter(pk=product.pk).update(stock=F("stock") - 1)
    except IntegrityError:  # The stock would be negative. The order and its event are both rolled back.
        return HttpResponse("Sold out", status=409)
    return redirect("home")


@require_POST
def device_token(request):
    """Issue a token with which the user's phone can sync their own wallet from the service."""
    return JsonResponse({"url": settings.PROJECTIONS_URL, "token": _token(request.user)})


def _token(user):
    claims = {"sub": str(user.pk), "scope": "read", "exp": int(time.time()) + 3600}
    return jwt.encode(claims, settings.PROJECTIONS_SECRET, "HS256")


def _wait_for(user, event_id):
    """Wait until the wallet shows the order. If the service is down, the order stands and the points come later."""
    url, headers = f"{settings.PROJECTIONS_URL}/api/wait", {"Authorization": f"Bearer {_token(user)}"}
    try:
        requests.get(url, {"event_id": event_id}, headers=headers, timeout=6).raise_for_status()
    except requests.RequestException as error:
        log.warning("The wallet does not show the order yet: %s", error)
