"""Requires the API key on every route of vLLM's server. vLLM's own key protects only some routes."""

import hashlib
import hmac
import os
from typing import Any

HASH = "CLUSTERCTL_KEY_HASH"
REFUSAL = b'{"error": {"message": "Give the key of `clusterctl serve`", "code": "invalid_api_key"}}'


class RequireKey:
    """ASGI middleware that rejects any request whose bearer token is not the server's API key."""

    def __init__(self, app: Any) -> None:
        self.app = app
        self.wanted = os.environ[HASH]

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan" or self._has_key(dict(scope["headers"])):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            headers = [(b"content-type", b"application/json"), (b"www-authenticate", b"Bearer")]
            await send({"type": "http.response.start", "status": 401, "headers": headers})
            await send({"type": "http.response.body", "body": REFUSAL})

    def _has_key(self, headers: dict[bytes, bytes]) -> bool:
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer":
            return False
        return hmac.compare_digest(hashlib.sha256(key).hexdigest(), self.wanted)
