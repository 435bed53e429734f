"""The patch of torch and fairseq that puts the adapters in place."""
