"""Reads and checks what the command line, the ini file and a test's marker ask for."""

from typing import NamedTuple

import pytest

from rankrun._base.errors import UsageError
from rankrun._base.numbers import is_seconds
from rankrun._model.options import Options, flag
from rankrun._testing.pytest import TIMER
from rankrun._testing.pytest.shims import running
from rankrun._testing.settings import DEFAULT_TIMEOUT, RanksSettings, read_settings
from rankrun._transport.table import TRANSPORTS

_PARAMETER = "_ranks"


class Choices(NamedTuple):
    """What the --ranks options ask for all tests."""

    options: Options
    timeout: float | None


def read_choices(config: pytest.Config) -> Choices:
    hosts, via = config.getoption("ranks_hosts"), config.getoption("ranks_via")
    if via is not None:
        _check_transport(via, hosts)
    if hosts:
        from rankrun._plan.hosts import parse_hosts

        try:
            parse_hosts(hosts)
        except UsageError as error:
            raise pytest.UsageError(f"--ranks-hosts: {error}") from None
    options = Options(hosts=hosts or None, via=via, label=True, keep_warm=_seconds(config, "ranks_keep_warm"))
    image, template = config.getoption("ranks_image"), config.getoption("ranks_pod_template")
    if via and TRANSPORTS[via].runs_image and not (image or template):
        raise pytest.UsageError(f"--ranks-via {via} needs an image with pytest in it. Give --ranks-image.")
    template = template and config.invocation_params.dir / template  # a test may change the folder
    options = options._replace(
        cmd=config.getoption("ranks_cmd"), image=image, pod_template=template and str(template)
    )
    return Choices(options, _seconds(config, "ranks_timeout"))


def parametrize(metafunc: pytest.Metafunc, mark: pytest.Mark) -> None:
    """Makes a test for each count of ranks."""
    try:
        counts = [settings.n for settings in read_settings(mark.args, mark.kwargs)]
    except UsageError:
        return  # raised here it would fail the whole module, so it is raised again when the test runs
    running.add_parameter(metafunc, _PARAMETER, counts, [f"ranks{count}" for count in counts])


def settings_of(item: pytest.Item) -> list[RanksSettings]:
    """Returns the test's RanksSettings: several where pytest cannot parametrize. Raises UsageError."""
    mark = item.get_closest_marker("ranks")
    assert mark is not None
    count = running.parameters(item).get(_PARAMETER)
    every = read_settings(mark.args, mark.kwargs)
    return [settings for settings in every if settings.n == count] or every


def limit_of(item: pytest.Item, settings: RanksSettings, choices: Choices) -> float:
    """Returns the shorter of rankrun's and pytest-timeout's limits, or the default if neither is set."""
    given = (settings.timeout or choices.timeout, item.stash.get(TIMER, None))
    return min(filter(None, given), default=DEFAULT_TIMEOUT)


def _check_transport(via: str, hosts: str | None) -> None:
    usable = {name: traits for name, traits in TRANSPORTS.items() if not traits.needs_cmd}
    if via not in usable:
        raise pytest.UsageError(f"--ranks-via must be one of {', '.join(usable)}, not {via!r}.")
    if usable[via].nodes_from == ("hosts",) and not hosts:
        raise pytest.UsageError(f"--ranks-via {via} needs nodes. Name them with --ranks-hosts.")
    if "hosts" not in usable[via].nodes_from and hosts:
        raise pytest.UsageError(f"--ranks-via {via} takes no --ranks-hosts. Leave out one or the other.")


def _seconds(config: pytest.Config, option: str) -> float | None:
    for name, text in ((flag(option), config.getoption(option)), (option, config.getini(option))):
        if text not in (None, ""):
            try:
                seconds = float(text)
            except (TypeError, ValueError):
                seconds = 0
            if not is_seconds(seconds):
                raise pytest.UsageError(f"{name} must be a number of seconds above 0, not {text!r}.")
            return seconds
    return None
