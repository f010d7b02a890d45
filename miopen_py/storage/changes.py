"""Tells every handle in this process, at the price of one comparison, that its cached picks may be old."""

from __future__ import annotations

token = object()


def announce() -> None:
    global token
    token = object()
