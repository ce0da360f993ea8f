"""`fp8-distopt doctor`: reports a device's capabilities and checks its kernels."""
