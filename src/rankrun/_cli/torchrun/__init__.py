"""What torchrun's own flags do. It ends here, so that the engine knows nothing of them."""
