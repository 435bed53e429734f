"""The parts of MONAI's test decorators."""

DEFAULT_TIMEOUT = 60.0  # of DistCall
