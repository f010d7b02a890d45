"""The only writer of measurements: checks and times candidates in a worker process."""
