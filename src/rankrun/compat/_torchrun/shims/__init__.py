"""Uses of the private parts of torch's launcher."""
