"""The app shares the service's database, and signs tokens with its first secret."""

import os
import secrets
from urllib.parse import unquote, urlsplit


def database_at(address):
    url = urlsplit(address)
    login = {"USER": unquote(url.username or ""), "PASSWORD": unquote(url.password or "")}
    return {
        "ENGINE": "django.db.backends.postgresql",
        "HOST": url.hostname,
        "PORT": url.port,
        "NAME": url.path[1:],
    } | login


DATABASES = {"default": database_at(os.environ.get("DATABASE_URL", "")) | {"ATOMIC_REQUESTS": True}}
PROJECTIONS_URL = os.environ.get("API_URL")
PROJECTIONS_SECRET = os.environ.get("TOKEN_SECRETS", "").split(",")[0]

SECRET_KEY = os.environ.get("DJANGO_SECRET_KEY") or secrets.token_hex()
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "django.contrib.sessions", "shop"]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.auth.middleware.LoginRequiredMiddleware",
]
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}]
ROOT_URLCONF = "shop.urls"
LOGIN_URL, LOGIN_REDIRECT_URL = "login", "home"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
