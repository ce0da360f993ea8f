"""`fp8-distopt doctor`: checks a device and its kernels, and under a launcher, a cluster."""
