"""What insight needs of the private parts of torch."""
