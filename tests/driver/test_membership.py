"""When an attempt has enough nodes, with no process and no clock."""

import math
import random

import pytest

from rankrun._driver.membership import Membership, MembershipPhase, Order


def fixed(count):
    return Membership(count, count, awaited=range(count), needed=range(count), limit=100, now=0)


def elastic(least, most, offered, needed=()):
    return Membership(least, most, awaited=offered, needed=needed, limit=100, last_call=30, now=0)


def orders_until_the_end(membership, now=0):
    orders = []
    while now < math.inf:
        if order := membership.tick(now):
            orders.append((now, order))
        now = membership.deadline
    return orders


def after(membership, *, came=(), lost=(), now=0):
    for place in came:
        membership.arrive(place)
    for place in lost:
        membership.lose(place)
    return membership.tick(now)


def test_a_fixed_job_starts_with_its_last_node():
    membership = fixed(3)
    assert after(membership, came=[2, 0]) is None and membership.phase is MembershipPhase.WAITING
    assert after(membership, came=[1]) is Order.START
    assert after(membership, lost=[1]) is None and membership.phase is MembershipPhase.COMPLETE


def test_it_reminds_ever_more_rarely_and_gives_up_at_the_limit():
    remind, give_up = Order.REMIND, Order.GIVE_UP
    assert orders_until_the_end(fixed(2)) == [(5, remind), (20, remind), (80, remind), (100, give_up)]


def test_a_needed_nodes_loss_waits_a_moment_for_others_like_it():
    membership = fixed(3)
    assert after(membership, lost=[0], now=1) is None and membership.phase is MembershipPhase.FAILING
    assert after(membership, lost=[1], now=1.2) is None
    assert orders_until_the_end(membership, 1.2) == [(1.3, Order.GIVE_UP)]


def test_it_does_not_wait_that_moment_once_all_have_been_heard_from():
    assert after(fixed(2), came=[1], lost=[0]) is Order.GIVE_UP


def test_enough_nodes_wait_the_last_call_for_more():
    membership = elastic(2, 3, range(3))
    assert after(membership, came=[0, 1], now=1) is None and membership.phase is MembershipPhase.LAST_CALL
    assert orders_until_the_end(membership, 1)[-1] == (31, Order.START)


def test_the_limit_cuts_the_last_call_short():
    membership = elastic(1, 2, range(2))
    membership.arrive(0)
    assert orders_until_the_end(membership, 90)[-1] == (100, Order.START)


def test_a_spare_does_not_stand_in_for_a_node_that_may_still_come():
    membership = elastic(2, 2, range(4))
    assert after(membership, came=[0, 2]) is None
    assert after(membership, lost=[1]) is Order.START


def test_spares_are_not_waited_for():
    assert after(elastic(2, 2, range(4)), came=[0, 1]) is Order.START


def test_a_node_that_is_not_awaited_counts_if_it_comes():
    assert after(elastic(2, 3, [0]), came=[0, 2]) is Order.START


def test_a_loss_ends_the_last_call_and_a_new_one_is_whole():
    membership = elastic(2, 3, range(3), needed=[0])
    after(membership, came=[0, 1])
    membership.leave(1, awaited=True)
    assert membership.tick(4) is None and membership.phase is MembershipPhase.WAITING
    membership.arrive(1)
    assert orders_until_the_end(membership, 10)[-1] == (40, Order.START)


def test_enough_nodes_do_not_start_without_a_needed_one():
    membership = elastic(2, 3, range(3), needed=[0])
    assert after(membership, came=[1, 2]) is None and membership.phase is MembershipPhase.WAITING


def test_too_few_nodes_are_tried_again_once_for_each_round_of_losses():
    membership = elastic(2, 2, range(2))
    after(membership, came=[0], lost=[1])
    assert [at for at, order in orders_until_the_end(membership) if order is Order.RETRY] == [2]


@pytest.mark.parametrize("seed", range(20))
def test_it_always_ends_once_by_the_limit_and_starts_only_with_enough(seed):
    draw = random.Random(seed)
    for _ in range(50):
        offered = draw.randint(1, 6)
        most = draw.randint(1, offered)
        least, needed = draw.randint(1, most), set(range(draw.randint(0, most)))
        membership, present, now, order = elastic(least, most, range(offered), needed), set(), 0, None
        while order not in (Order.START, Order.GIVE_UP):
            now = min(now + draw.expovariate(0.2), membership.deadline)
            place = draw.randrange(offered)
            if draw.random() < 0.6:
                membership.arrive(place), present.add(place)
            elif draw.random() < 0.3:
                membership.lose(place), present.discard(place)
            order = membership.tick(now)
        assert now <= 100 and membership.tick(now + 1000) is None
        assert order is Order.GIVE_UP or (len(present) >= least and needed <= present)
