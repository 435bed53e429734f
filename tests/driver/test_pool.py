"""Which agent a RankPool gives a job, and what it leaves running."""

import os
import sys

import pytest
from support.waiting import alive, until

from rankrun._driver.api import JobSpec, OutputSink, RankCommand, RankPool
from rankrun._model.options import Options
from rankrun._model.program import Program
from rankrun._plan.layout import make_plan
from rankrun._plan.options import checked


class Printed(OutputSink):
    captures = True

    def __init__(self):
        self.text = ""

    def write(self, rank, stream, data):
        self.text += data.decode()


def shell(command, n=1):
    options = checked(Options(n, timeout=60))
    program, plan = Program("command", "sh", ["-c", command]), make_plan(options, {})
    return JobSpec(program, options, plan, None, [], Printed(), keep_logs=False)


def agent_of(pool, key=None):
    spec = shell("echo $PPID")
    assert pool.run(spec, key).report.status == "ok"
    return int(spec.output.text)


def printed_pid(spec):
    return int(until(lambda: spec.output.text, "the rank to start"))


@pytest.fixture
def pool():
    with RankPool() as pool:
        yield pool


def test_each_key_keeps_its_agent_until_the_pool_is_closed(pool):
    first, second, third = (agent_of(pool, key) for key in "aba")
    assert first == third != second
    pool.close()
    assert not alive(first) and not alive(second)
    assert agent_of(pool, "a") != first


def test_a_started_job_holds_its_agent_until_it_ends(pool):
    spec = shell("echo $PPID; exec sleep 100")
    job = pool.start(spec)
    assert agent_of(pool) != printed_pid(spec)
    job.stop()
    assert job.wait().report.status == "interrupted"
    assert agent_of(pool) == printed_pid(spec)


@pytest.mark.timeout(30)
def test_a_job_can_be_awaited_after_a_ctrl_c_that_came_with_the_news_of_its_end(pool):
    job = pool.start(shell("true"))
    assert job.ends_within(20)

    def interrupt(frame, event, function):
        if event == "c_return" and function.__name__ == "get":
            raise KeyboardInterrupt

    sys.setprofile(interrupt)  # its error removes it
    with pytest.raises(KeyboardInterrupt):
        job.next()
    assert job.wait().report.status == "ok"


@pytest.mark.parametrize("error", [KeyboardInterrupt, KeyError])
def test_a_job_does_not_outlast_an_error_in_its_follower(pool, error):
    spec = shell("echo $$; exec sleep 100")

    def follow(job):
        printed_pid(spec)
        raise error

    with pytest.raises(error):
        pool.run(spec, follow=follow)
    assert not alive(printed_pid(spec))
    assert alive(agent_of(pool))


def test_a_forked_child_gets_an_agent_of_its_own(cli):
    source = f"""
        import os, sys
        sys.path += {[os.path.dirname(__file__), *sys.path]!r}
        from test_pool import RankPool, agent_of

        with RankPool() as pool:
            before = agent_of(pool)
            if child := os.fork():
                os.waitpid(child, 0)
            print(agent_of(pool) == before, flush=True)
    """
    assert cli.python(cli.write(source)).ok().stdout == "False\nTrue\n"


def test_adapt_gives_each_rank_its_own_command(pool):
    def adapt(rank, usual):
        return RankCommand(["-c", f"echo {rank.rank} $OWN ${{RANK-none}}"], {"OWN": usual.variables["RANK"]})

    spec = shell("exit 1", n=2)._replace(adapt=adapt)
    assert pool.run(spec).report.status == "ok"
    assert sorted(spec.output.text.splitlines()) == ["0 0 none", "1 1 none"]
