"""Options, hostfiles and scheduler variables in; which rank runs where out. No I/O but reading."""
