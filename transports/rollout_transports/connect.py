"""Picks the connector that the settings ask for."""

from .attach import AttachConnector
from .connector import Connector
from .endpoint import Endpoint
from .http_links import HttpConnector
from .link import LinkSettings


def connector_for(endpoint: Endpoint, settings: LinkSettings) -> Connector:
    if settings.transport == "http":
        return HttpConnector(endpoint, settings)
    return (AttachConnector if settings.attach else Connector)(endpoint, settings)
