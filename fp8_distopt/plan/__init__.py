"""Memory and traffic of a job, worked out without running it."""
