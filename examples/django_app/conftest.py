import pytest
from django.conf import settings
from django.core.management import call_command
from shop.settings import database_at


@pytest.fixture(scope="session")
def django_db_setup(projections_database_url, django_db_blocker):
    settings.DATABASES["default"].update(database_at(projections_database_url))
    with django_db_blocker.unblock():
        call_command("migrate", verbosity=0)
