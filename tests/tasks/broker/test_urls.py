import pytest

from tasks.broker import urls
from tasks.db.errors import Problem


def test_a_plus_in_a_sentinel_s_password_stays():
    _, options = urls.for_celery("sentinel://127.0.0.1:1/0?master=main&sentinel_password=a+b%26", 1)
    assert options["sentinel_kwargs"]["password"] == "a+b&"


@pytest.mark.parametrize("read", [lambda url: urls.for_celery(url, 1), lambda url: urls.client(url, 1, 1)])
@pytest.mark.parametrize("url", ["sentinel://:secret@127.0.0.1:1/0", "sentinel://:secret@127.0.0.1:1/x?master=main"])
def test_a_sentinel_url_that_cannot_be_read_gets_the_right_form(read, url):
    with pytest.raises(Problem, match="master=NAME") as raised:
        read(url)
    assert "secret" not in str(raised.value)
