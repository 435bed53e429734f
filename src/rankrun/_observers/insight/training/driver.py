"""The driver's part."""

from rankrun._driver.observing import Observer

TRAINING = Observer(lambda job: None, is_insight=True)
