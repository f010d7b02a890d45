"""A diagnosis or an audit as text, as a page and as a script."""
