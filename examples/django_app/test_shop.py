import pytest
from shop.models import Order, Product, Wallet

pytestmark = pytest.mark.django_db(transaction=True)  # The service sees only what is committed.


@pytest.fixture
def ann(client, django_user_model, projections, settings):
    settings.PROJECTIONS_URL, settings.PROJECTIONS_SECRET = projections.url, projections.token_secret
    client.force_login(user := django_user_model.objects.create(username="ann"))
    return str(user.pk)


@pytest.fixture
def buy_tea(client):
    tea = Product.objects.create(name="tea", cents=450, stock=1)
    return lambda: client.post(f"/buy/{tea.pk}", follow=True)


def test_the_page_after_an_order_shows_its_points(ann, buy_tea, caplog):
    assert "You have 4 points" in buy_tea().text and "does not show the order" not in caplog.text


def test_an_order_that_is_rolled_back_earns_nothing(ann, buy_tea, projections):
    assert [buy_tea().status_code for _ in range(2)] == [200, 409]
    projections.wait()
    assert (Order.objects.count(), Wallet.objects.get(user_id=ann).points) == (1, 4)


def test_a_device_syncs_only_its_own_wallet_and_cannot_credit_it(ann, buy_tea, client, projections):
    order = {"event_type": "OrderPlaced", "order_id": "other", "cents": 900}
    projections.send(order | {"user_id": "someone else"})
    buy_tea()
    token = client.post("/token").json()["token"]
    synced = projections.request("POST", "/api/sync", token=token, json={"tables": ["wallets"]}).json()
    assert list(synced["tables"]["wallets"]["rows"].values()) == [{"user_id": ann, "points": 4}]
    assert projections.request("POST", "/api/events", token=token, json=order | {"user_id": ann}).status_code == 403
