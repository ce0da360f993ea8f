"""Estimates of a job's memory, traffic and step time, made without running it."""
