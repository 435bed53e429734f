"""The parts of MONAI's test decorators."""
