"""A request's answers, from the engine's tokens to deltas."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from keenvl.engine.answer import Answer
from keenvl.engine.grammar import Vocabulary
from keenvl.engine.request import Token
from keenvl.server.errors import ApiError
from keenvl.server.reply import Delta, Parser

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
# Of all answers together. Each takes about 60 us to send, under the lock that the engine's thread needs too, so with
# many clients a delta holds several tokens.
DELTAS_A_SECOND = 3000
_SHORTEST_PAUSE = 0.002  # seconds


@dataclass
class Choice:
    index: int
    answer: Answer
    parser: Parser | None
    special_tags: Mapping[int, str]  # which the parser needs, and the tokens' text leaves out
    stop_tokens: Mapping[int, str]  # with what each adds to the tokens' text that is no part of the answer
    many_calls: bool
    deadline: float  # of `time.monotonic`
    running: Callable[[], int]  # how many answers the engine is working on
    tokens: int = 0
    thought_tokens: int = 0

    async def deltas(self) -> AsyncIterator[Delta]:
        async for tokens in self.answer._arrivals():
            for delta in self._joined(tokens):
                if delta.thought or delta.content or delta.calls or delta.tokens or delta.finish_reason:
                    yield delta
                if delta.finish_reason:
                    self.answer.cancel()
                    return
            if (pause := self.running() / DELTAS_A_SECOND) > _SHORTEST_PAUSE:
                await asyncio.sleep(pause)
        raise ApiError(503, "The server is stopping.")

    def _joined(self, tokens: list[Token]) -> Iterator[Delta]:
        """As few deltas as keep the order, since one is read as its thought, then its content, then its calls."""
        joined: list[Delta] = []
        for delta in map(self._read, tokens):
            if joined and (joined[-1].calls or (delta.thought and any(it.content for it in joined))):
                yield Delta.total(joined)
                joined = []
            joined.append(delta)
            if delta.finish_reason:
                break
        yield Delta.total(joined) if joined[1:] else joined[0]

    def _read(self, token: Token) -> Delta:
        parser, was_thinking = self.parser, self.parser is not None and self.parser.is_thinking
        reason = token.finish_reason or ("length" if time.monotonic() > self.deadline else None)
        delta = Delta(self.index, finish_reason=reason)
        text = (token.text or "").removesuffix(self.stop_tokens.get(token.id, ""))
        if parser is None:
            delta.content = text
        else:
            parser.add(text + self.special_tags.get(token.id, ""), reason is not None, delta)
            if parser.calls and (reason == "stop" or (reason is None and not self.many_calls)):
                delta.finish_reason = "tool_calls"
        self.tokens += 1
        if was_thinking or delta.thought or (parser is not None and parser.is_thinking):
            self.thought_tokens += 1
        elif token.logprob is not None and token.id not in self.stop_tokens:
            delta.tokens.append(token)
        return delta


class Usage(NamedTuple):
    prompt: int
    cached: int
    completion: int
    thought: int


@dataclass
class Generation:
    model: str
    vocabulary: Vocabulary
    choices: list[Choice] = field(default_factory=list)
    prompts: list[Answer] = field(default_factory=list)  # the first answer to each
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: int = field(default_factory=lambda: int(time.time()))

    def cancel(self) -> None:
        for choice in self.choices:
            choice.answer.cancel()

    def deltas(self) -> AsyncIterator[Delta]:
        """Of all choices, as they come."""
        return self.choices[0].deltas() if len(self.choices) == 1 else self._merged()

    async def _merged(self) -> AsyncIterator[Delta]:
        arrivals: asyncio.Queue[Delta | Exception] = asyncio.Queue()

        async def forward(choice: Choice) -> None:
            try:
                async for delta in choice.deltas():
                    arrivals.put_nowait(delta)
            except Exception as error:
                arrivals.put_nowait(error)

        tasks = [asyncio.create_task(forward(choice)) for choice in self.choices]  # they end as their answers do
        unfinished = len(tasks)
        while unfinished:
            if isinstance(arrival := await arrivals.get(), Exception):
                raise arrival
            unfinished -= arrival.finish_reason is not None
            yield arrival

    async def whole(self) -> list[Delta]:
        """Each choice's sum."""
        deltas: list[list[Delta]] = [[] for _ in self.choices]
        async for delta in self.deltas():
            deltas[delta.choice].append(delta)
        return list(map(Delta.total, deltas))

    @property
    def usage(self) -> Usage:
        results = [answer._request.result for answer in self.prompts]
        return Usage(
            sum(len(result.prompt_ids) for result in results),
            sum(result.cached_tokens for result in results),
            sum(choice.tokens for choice in self.choices),
            sum(choice.thought_tokens for choice in self.choices),
        )

    def completion_usage(self) -> dict[str, Any]:
        usage, results = self.usage, [choice.answer._request.result for choice in self.choices]
        details, accepted = {"reasoning_tokens": usage.thought}, sum(result.accepted_tokens for result in results)
        if drafted := sum(result.drafted_tokens for result in results):
            details |= {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": drafted - accepted}
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.completion,
            "total_tokens": usage.prompt + usage.completion,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": details,
        }

    def logprobs(self, tokens: list[Token]) -> list[dict[str, Any]]:
        return [
            self._logprob(token.id, token.logprob or 0.0)
            | {"top_logprobs": [self._logprob(*other) for other in (token.top_logprobs or {}).items()]}
            for token in tokens
        ]

    def _logprob(self, token: int, logprob: float) -> dict[str, Any]:
        """A token may be part of a character, and then only its bytes are exact."""
        spelling = self.vocabulary.bytes_of(token)
        text = spelling.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(LEAST_LOGPROB, logprob), "bytes": list(spelling)}
