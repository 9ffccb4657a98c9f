"""ASGI middleware that makes vLLM's server offer a base model and its LoRA adapter as one model."""

import json
from typing import Any

BASE = "+base"  # ends the name of the base, which vLLM wants to differ from the adapter's
ADAPTER_ID = 1  # vLLM counts the adapters that it loads


class AdapterRouter:
    """ASGI middleware that routes requests to the LoRA adapter, and hides the base model.

    Without it, vLLM lists the base first, and answers from the base whenever a request names no model.
    """

    def __init__(self, app: Any) -> None:
        self.app = app
        self.idle_layers: list[str] | None = None

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "http" and scope["method"] == "POST":
            await self._post(scope, receive, send)
        elif scope["type"] == "http" and scope["path"] == "/v1/models":
            await self._list_models(scope, send)
        else:
            await self.app(scope, receive, send)

    async def _list_models(self, scope: dict[str, Any], send: Any) -> None:
        """Answers /v1/models with a single model: the base's description under the adapter's name."""
        models = await scope["app"].state.openai_serving_models.show_available_models()
        listing = models.model_dump()
        base, adapter = listing["data"]
        model = base | {"id": adapter["id"]}
        await _reply(send, 200, listing | {"data": [model]})

    async def _post(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        """Forwards a POST request to the LoRA adapter, or answers 500 if vLLM skips some of its layers."""
        state = scope["app"].state
        if self.idle_layers is None:
            found = await state.engine_client.collective_rpc("unmatched_adapter_layers", 60, (ADAPTER_ID,))
            self.idle_layers = found[0]
        if self.idle_layers:
            message = f"vLLM cannot apply LoRA to {self.idle_layers[0]}; serve it with -- --dtype=float32"
            return await _reply(send, 500, {"error": {"message": message}})

        adapter_name = state.args.lora_modules[0].name
        body = _with_model(await _body(receive), adapter_name)
        headers = [header for header in scope["headers"] if header[0] != b"content-length"]
        headers.append((b"content-length", b"%d" % len(body)))
        unread = [{"type": "http.request", "body": body}]

        async def replay() -> Any:
            return unread.pop() if unread else await receive()

        await self.app(scope | {"headers": headers}, replay, send)


def _with_model(body: bytes, name: str) -> bytes:
    """Returns a JSON request body with its `model` set to `name`, if it names no model or the base model.

    Any other body is returned unchanged.
    """
    try:
        request = json.loads(body)
    except (ValueError, RecursionError):
        return body
    if isinstance(request, dict) and request.get("model") in (None, "", name + BASE):
        return json.dumps(request | {"model": name}).encode()
    return body


async def _body(receive: Any) -> bytes:
    """Reads and returns the whole body of an HTTP request from an ASGI `receive` function."""
    pieces = []
    more = True
    while more:
        message = await receive()
        pieces.append(message.get("body", b""))
        more = message.get("more_body", False)
    return b"".join(pieces)


async def _reply(send: Any, status: int, document: dict[str, Any]) -> None:
    """Sends an HTTP response with this status and a JSON body through an ASGI `send` function."""
    headers = [(b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": json.dumps(document).encode()})
