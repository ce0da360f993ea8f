"""What the optimizer allocates: the table of parameters, the buckets, and the pools of spare buffers."""
