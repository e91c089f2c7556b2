from dataclasses import replace

import torch

from studio.engine.forward.network import Network
from studio.engine.generate.generator import Generator
from studio.engine.generate.limits import Limits
from studio.engine.generate.requests import Request, greedy
from studio.engine.text.encoder import Encoder
from studio.events import Monitor
from tests import tiny


def generator_of(model, encoder=None, dtype=torch.float32, monitor=None, **limits):
    network = Network(model, dtype)
    encoder = encoder or Encoder(tiny.tokenizer(), 512)
    return Generator(network, encoder, monitor or Monitor(), replace(Limits.of(network), **limits))


def scripted(generator, tokens):
    """Its model says `tokens`, whatever it is asked."""
    script = iter(tokens)

    def speak(module, inputs, logits):
        logits[..., next(script)] = 1e3

    generator.network.model.get_output_embeddings().register_forward_hook(speak)
    return generator


def generations(generator, requests):
    return [generation for _, generation in sorted(generator.run(requests), key=lambda pair: pair[0])]


def greedily(generator, prompts, count):
    return generations(generator, [Request(prompt, greedy(count), logprobs=0) for prompt in prompts])


@torch.no_grad()
def own_logprobs(model, prompt, ids):
    """[ids, vocabulary] by transformers, with no cache, no batch and no padding."""
    device = model.get_output_embeddings().weight.device
    logits = model.eval()(input_ids=torch.tensor([[*prompt, *ids]], device=device), use_cache=False).logits
    return logits[0, len(prompt) - 1 : -1].float().log_softmax(1).cpu()


def assert_greedy(model, found, tolerance=2e-4):
    for generation in found:
        expected = own_logprobs(model, generation.prompt, generation.ids)
        assert generation.ids == expected.argmax(1).tolist()
        torch.testing.assert_close(
            torch.tensor(generation.logprobs), expected.amax(1), atol=tolerance, rtol=0
        )


def random_prompts(lengths, start=0, seed=0):
    """All begin with the same `start` tokens."""
    ids = torch.randint(
        3, 320, (len(lengths) + 1, max(*lengths, start)), generator=torch.Generator().manual_seed(seed)
    )
    return [
        [*ids[-1, :start].tolist(), *row[:length].tolist()] for row, length in zip(ids, lengths, strict=False)
    ]
