"""The driver's part."""

from rankrun._driver.observing import Observer

TRAINING = Observer(lambda job: None, rank="rankrun._observers.insight.training.rank", is_insight=True)
