import socket
import subprocess
import sys
from unittest import mock

import pytest

from tasks.db.errors import Problem
from workers.local.stack.ports import LOOPBACK, free_port

# Among so few ports, picks that nothing keeps apart are all but certain to repeat.
PICK_AND_WAIT = """
import sys
from workers.local.stack import ports
ports.PORTS = ports.PORTS[:200]
print(*(ports.free_port() for _ in range(30)), flush=True)
sys.stdin.read()
"""


def picker():
    return subprocess.Popen([sys.executable, "-c", PICK_AND_WAIT], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def test_no_port_is_given_twice_before_its_server_listens_in_one_process_or_two():
    with picker() as one, picker() as other:
        picked = one.stdout.readline().split() + other.stdout.readline().split()
    assert len(set(picked)) == 60


def test_a_server_gets_its_port_again_unless_another_listens_there():
    port = free_port()
    assert free_port(port) == port
    with socket.create_server((LOOPBACK, port)):
        assert free_port(port) != port


def test_a_reserved_port_is_not_tried_since_that_could_keep_its_server_from_listening(monkeypatch):
    monkeypatch.setattr("workers.local.stack.ports.PORTS", [free_port()] * 100)
    with mock.patch("socket.create_server") as listen, pytest.raises(Problem, match="found no free port"):
        free_port()
    assert listen.call_count == 0
