"""The driver's part."""

from rankrun._driver.observing import Observer

TIMING = Observer(lambda job: None, is_insight=True)
