"""Memory, traffic and step time of a job, worked out without running it."""
