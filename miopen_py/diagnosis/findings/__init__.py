"""Each module looks for some kinds of trouble in a case."""
