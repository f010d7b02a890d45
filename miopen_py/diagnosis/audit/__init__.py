"""The pick for each problem of a workload, on any target, beside what its log says."""
