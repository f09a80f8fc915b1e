from dataclasses import replace

from tasks.queries.read_your_writes import Write
from tasks.queries.waits import Wait
from tests.site import until


def test_an_operator_s_wait_ends_with_the_cause_if_a_failover_has_lost_its_position(site):
    timing = replace(site.service.timing, wait_report=1e-9, command_give_up=0.2)
    service = replace(site.service, settings=site.service.settings.model_copy(update={"timing": timing}))
    wait = Wait(service, Write(7, rows_only=False), notify=print)
    [holdup] = until(wait.outcome).holdups
    assert holdup.reason == "there is no position 7 yet; the journal's head is at 0"
