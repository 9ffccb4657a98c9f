"""Reads the URL of a reward service: its host, its secrets, and the proxy that leads to it."""

import contextlib
import ipaddress
import urllib.request
from base64 import b64encode
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from clusterctl.errors import BadInput


def proxy_for(url: SplitResult) -> SplitResult | None:
    """Returns the proxy that the environment names for this URL. This machine is always reached directly."""
    proxies = urllib.request.getproxies_environment()
    proxy = proxies.get(url.scheme)
    if not proxy or _is_direct(url, proxies.get("no", "")):
        return None

    if "://" not in proxy:
        proxy = f"http://{proxy}"
    parts = parts_of(proxy)
    if not parts or parts.scheme not in ("http", "https"):
        # The message leaves out the variable's value, which may hold a login.
        raise BadInput(
            f'{url.scheme}_proxy is not the address of an HTTP proxy; write it like "http://proxy:3128", '
            f"or add {url.hostname} to no_proxy"
        )
    return parts


def _is_direct(url: SplitResult, no_proxy: str) -> bool:
    """Returns whether the host is this machine, or is in `no_proxy` by name, address or network."""
    if url.hostname == "localhost" or urllib.request.proxy_bypass(host_of(url)):
        return True
    try:
        address = ipaddress.ip_address(url.hostname or "")
    except ValueError:
        return False
    for entry in no_proxy.split(","):
        with contextlib.suppress(ValueError):  # the entry is a name
            if address in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return address.is_loopback or address.is_unspecified


def parts_of(url: str) -> SplitResult | None:
    """Returns a URL's parts, or None if it has no valid host and port."""
    try:
        parts = urlsplit(url)
        return parts if parts.hostname and parts.port != 0 else None
    except ValueError:
        return None


def host_of(url: SplitResult) -> str:
    """Returns the host with its port, and without the login."""
    return url.netloc.rpartition("@")[2]


def secrets_of(url: SplitResult) -> set[str]:
    """Returns the password and the query, in each form in which a reply may quote them."""
    password = url.password or ""
    found = {url.query, password, unquote(password)}
    found.update(value for _, value in parse_qsl(url.query))
    if url.username:
        login = unquote(f"{url.username}:{password}")
        found.add(b64encode(login.encode()).decode())  # as the header of basic authentication has it
    return found
