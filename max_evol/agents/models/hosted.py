"""Models behind an HTTP API, through LangChain's clients.

Nothing but plain text is asked for, so a model needs neither tool calling nor a JSON mode.
"""

import email.utils
import math
import os
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

import langsmith
from langchain_core.exceptions import ContextOverflowError

from max_evol.agents.models.messages import Call, ProviderError, Reply
from max_evol.agents.models.providers import Model

_AZURE_VERSION = "2024-10-21"
_PASSING = (408, 409, 425, 429)
_OVERFLOW = re.compile(
    r"context.(length|size|window)|maximum (model length|number of tokens)|too many tokens"
    r"|(prompt|input) is too long",
    re.I,
)
_NO_CREDIT = re.compile(r"insufficient_quota|credit balance")


class Hosted:
    def __init__(self, model: Model, seconds: float) -> None:
        self._model = model
        self._client = _client(model, seconds)
        self.context = (self._client.profile or {}).get("max_input_tokens")

    def waiting(self, call: Call) -> None:
        return None

    def answer(self, call: Call) -> Iterator[str | Reply]:
        messages = [(message.role, message.text) for message in call.messages]
        limit = {"max_tokens": call.reply_tokens} if call.reply_tokens else {}
        try:
            # LANGSMITH_TRACING in a user's environment would upload their kernels.
            with langsmith.tracing_context(enabled=False):
                if call.stream:
                    whole = None
                    for chunk in self._client.stream(messages, **limit):
                        whole = chunk if whole is None else whole + chunk
                        yield str(chunk.text)
                else:
                    whole = self._client.invoke(messages, **limit)
        # What a client raises for a malformed body ranges from KeyError to its own classes.
        except Exception as error:
            raise self._fault(error) from None
        yield _reply(whole, call)

    def _fault(self, error: Exception) -> ProviderError:
        status = getattr(error, "status_code", None)
        if not isinstance(status, int):
            if isinstance(error, ContextOverflowError):
                return ProviderError("overflow", str(error))
            parts = urlsplit(self._model.url or "")
            place = f"{parts.scheme}://{parts.netloc}"
            cause = error.__cause__ or error
            while cause.__cause__:
                cause = cause.__cause__
            return ProviderError("passing", f"{place} gave no usable answer: {_told(cause)}")
        told = f"HTTP {status}: {_detail(error)}"
        if status in (401, 403):
            variables = self._model.service.key_variables
            remedy = f"Check {variables[0]}" if variables else "Set the provider's key_variable"
            return ProviderError("lasting", f"the key was refused ({told}). {remedy}")
        everything = f"{error} {getattr(error, 'body', '')}"  # its code as well as its message
        if status == 413 or (status != 429 and _OVERFLOW.search(everything)):
            return ProviderError("overflow", told)
        if (status in _PASSING or status >= 500) and not _NO_CREDIT.search(everything):
            headers = getattr(getattr(error, "response", None), "headers", {})
            return ProviderError("passing", told, retry_after(headers))
        return ProviderError("lasting", told)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """In seconds. The header holds either a number of them or a date."""
    text = headers.get("retry-after", "")
    readers = (
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(text),
        lambda: email.utils.parsedate_to_datetime(text).timestamp() - time.time(),
    )
    for read in readers:
        try:
            seconds = read()
        except (KeyError, ValueError, OverflowError):
            continue
        return max(seconds, 0.0) if math.isfinite(seconds) else None
    return None


def _client(model: Model, seconds: float) -> Any:
    # Left empty, the key would be read from OPENAI_API_KEY and sent to somebody else's server.
    common: dict[str, Any] = {"api_key": model.key or "none", "timeout": seconds, "max_retries": 0}
    if model.endpoint.temperature is not None:
        common["temperature"] = model.endpoint.temperature
    if model.service.protocol == "anthropic":
        from langchain_anthropic import ChatAnthropic

        return ChatAnthropic(model_name=model.name, base_url=model.url, stop=None, **common)
    from langchain_openai import AzureChatOpenAI, ChatOpenAI

    common |= {"model": model.name, "stream_usage": True}
    if model.service.protocol == "azure":
        version = os.environ.get("OPENAI_API_VERSION") or _AZURE_VERSION
        return AzureChatOpenAI(
            azure_endpoint=model.url, azure_deployment=model.name, api_version=version, **common
        )
    # OpenAI serves some models by its Responses API alone, which compatible servers lack.
    theirs = urlsplit(model.url or "").hostname == "api.openai.com"
    return ChatOpenAI(base_url=model.url, use_responses_api=None if theirs else False, **common)


def _reply(message: Any, call: Call) -> Reply:
    facts = message.response_metadata if message is not None else {}
    ending = facts.get("finish_reason") or facts.get("stop_reason") or facts.get("status")
    if call.stream and not ending:
        raise ProviderError("passing", "the stream broke off")
    usage = message.usage_metadata or {}
    return Reply(
        str(message.text),
        truncated=ending in ("length", "max_tokens", "incomplete", "model_context_window_exceeded"),
        input_tokens=usage.get("input_tokens") or 0,
        output_tokens=usage.get("output_tokens") or 0,
    )


def _detail(error: Exception) -> str:
    body = getattr(error, "body", None)
    body = body.get("error", body) if isinstance(body, dict) else body
    return " ".join(str((isinstance(body, dict) and body.get("message")) or body or error).split())


def _told(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}".rstrip(": ")
