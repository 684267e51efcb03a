"""Mixture-of-experts layers whose experts are on servers; see docs/reference/experts.md."""

from ._dispatcher import Call, Dispatcher
from ._server import serve

__all__ = ["Call", "Dispatcher", "serve"]
