"""The frozen products and the adapters beside them."""

import torch
from peft import LoraConfig

from studio.engine.forward.network import Network
from tests.engine import plain


def test_networks_on_one_base_share_its_weights_and_keep_their_own_adapters():
    model = plain.tuned().eval()
    model.add_adapter("other", LoraConfig(r=3, target_modules=["k_proj", "up_proj"], init_lora_weights=False))
    examples = [(row,) for row in plain.sequences()]
    ids = torch.as_tensor(examples[0][0].ids)[None].long()
    frozen = [one for name, one in model.named_parameters() if ".lora_" not in name]
    networks, expected, places = [], [], []

    def build():
        networks.append(Network(model, torch.float32))
        expected.append(model(ids).logits[0, :-1][examples[0][0].trained[1:]])
        places.append([one.data_ptr() for one in frozen])

    for name in ("default", "other"):
        model.set_adapter(name)
        build()
    with model.disable_adapter():
        build()
    assert places[0] == places[1] == places[2]
    assert not torch.allclose(expected[1], expected[2], atol=1e-3)
    for network, logits in zip(networks, expected, strict=True):
        assert network.fused
        with torch.no_grad():
            found = network.head(network.hidden(network.collate(examples[:1])))
        torch.testing.assert_close(found, logits, atol=1e-4, rtol=1e-4)
