from django.contrib.auth.views import LoginView
from django.urls import path

from shop import views

urlpatterns = [
    path("", views.home, name="home"),
    path("buy/<int:product_id>", views.buy, name="buy"),
    path("token", views.device_token),
    path("login", LoginView.as_view(), name="login"),
]
