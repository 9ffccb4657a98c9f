"""Middleware for vLLM's server, which offers a base and its adapter as two models. This makes them one."""

import json
from typing import Any

BASE = "+base"  # ends the name of the base, which vLLM wants to differ from the adapter's
ADAPTER_ID = 1  # vLLM counts the adapters that it loads


class ToAdapter:
    """vLLM would list the base first, and answer from it whenever a request names no model."""

    def __init__(self, app: Any) -> None:
        self.app = app
        self.idle_layers: list[str] | None = None

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "http" and scope["method"] == "POST":
            await self._post(scope, receive, send)
        elif scope["type"] == "http" and scope["path"] == "/v1/models":
            listing = (await scope["app"].state.openai_serving_models.show_available_models()).model_dump()
            base, adapter = listing["data"]
            await _reply(send, 200, listing | {"data": [base | {"id": adapter["id"]}]})
        else:
            await self.app(scope, receive, send)

    async def _post(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        state = scope["app"].state
        if self.idle_layers is None:
            found = await state.engine_client.collective_rpc("idle_adapter_layers", 60, (ADAPTER_ID,))
            self.idle_layers = found[0]
        if self.idle_layers:
            message = f"vLLM cannot apply LoRA to {self.idle_layers[0]}; serve it with -- --dtype=float32"
            return await _reply(send, 500, {"error": {"message": message}})
        body = _with_model(await _body(receive), state.args.lora_modules[0].name)
        headers = [header for header in scope["headers"] if header[0] != b"content-length"]
        unread = [{"type": "http.request", "body": body}]

        async def replay() -> Any:
            return unread.pop() if unread else await receive()

        await self.app(scope | {"headers": [*headers, (b"content-length", b"%d" % len(body))]}, replay, send)


def _with_model(body: bytes, name: str) -> bytes:
    try:
        request = json.loads(body)
    except (ValueError, RecursionError):
        return body
    if isinstance(request, dict) and request.get("model") in (None, "", name + BASE):
        return json.dumps(request | {"model": name}).encode()
    return body


async def _body(receive: Any) -> bytes:
    pieces = []
    more = True
    while more:
        message = await receive()
        pieces.append(message.get("body", b""))
        more = message.get("more_body", False)
    return b"".join(pieces)


async def _reply(send: Any, status: int, document: dict[str, Any]) -> None:
    headers = [(b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": json.dumps(document).encode()})
