"""Lists of problems: built-in networks, and the text that carries problems to and from files."""
