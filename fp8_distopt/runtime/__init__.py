"""What depends on the host, the device or the version of torch."""
