"""All that relies on the insides of torch's test harness and of multiprocessing."""
