"""The parts of ESPnet's launcher."""
