"""The problem types, each with its key and a float64 reference that shares no code with any kernel."""
