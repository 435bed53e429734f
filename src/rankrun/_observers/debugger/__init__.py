"""Makes `breakpoint()` in a rank open pdb on the terminal that started the job."""
