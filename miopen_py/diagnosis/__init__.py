"""What MIOpen does with a workload, and what to do about it."""
