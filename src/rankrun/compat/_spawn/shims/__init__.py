"""Uses of the private parts of multiprocessing."""
