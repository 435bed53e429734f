"""fairseq's distributed start-up: infer the fields from the launcher, then spawn ranks or be one."""
