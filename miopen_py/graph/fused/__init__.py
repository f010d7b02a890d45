"""The operations that only passes, or some targets, have. Each file has one kind, and its lowering."""
