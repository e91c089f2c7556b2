"""How much the generator takes on at once, given the memory that is free when it starts."""

from dataclasses import dataclass

from studio.engine import hardware
from studio.engine.forward.network import Network

_CACHE_SHARE = 0.5
_WORKING_SHARE = 0.15  # for a pass over prompts, and as much again for sampling
_BYTES_PER_LOGIT = 20  # the logits, and the copies that sampling makes
_WIDTHS_PER_TOKEN = 32  # the most that a block holds for one token, as a multiple of the model's width
# A CPU gains nothing from more, and would answer Stop later.
_MOST_REQUESTS = {"cuda": 256, "mps": 64, "cpu": 128}
_MOST_PASS_TOKENS = {"cuda": 8192, "mps": 2048, "cpu": 1024}
_LEAST_PASS_TOKENS = 128


@dataclass(frozen=True)
class Limits:
    requests: int  # in the batch
    pass_tokens: int  # of prompts
    cache_bytes: int  # A request that is alone may take more.

    @classmethod
    def of(cls, network: Network, sharers: int = 1) -> "Limits":
        """`sharers` generators take turns on the device, and each keeps its own cache."""
        kind = network.device.type
        free = hardware.memory_available(network.device)
        working = int(free * _WORKING_SHARE)
        width = network.model.get_input_embeddings().weight.shape[1]
        requests = working // (network.head.vocabulary * _BYTES_PER_LOGIT)
        tokens = working // (width * _WIDTHS_PER_TOKEN * network.dtype.itemsize)
        return cls(
            requests=max(1, min(requests, _MOST_REQUESTS[kind])),
            pass_tokens=max(_LEAST_PASS_TOKENS, min(tokens, _MOST_PASS_TOKENS[kind])),
            cache_bytes=int(free * _CACHE_SHARE / sharers),
        )
