"""What this machine can do, and whether its kernels are right."""
