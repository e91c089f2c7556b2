import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

from studio.engine.compress import depth, masks, pruning
from studio.engine.compress.calibration import Calibration
from studio.engine.model.layers import blocks, linears, matrix
from studio.errors import StudioError
from studio.events import Monitor
from tests import tiny

TEXT = list(torch.randint(3, 320, (6, 40), generator=torch.Generator().manual_seed(0)))


def problem(outputs=6, inputs=16):
    torch.manual_seed(0)
    x = torch.randn(400, inputs).double() @ torch.randn(inputs, inputs).double() * torch.rand(inputs) * 3
    return torch.randn(outputs, inputs).double(), x


def test_magnitude_ranks_the_matrix_and_wanda_each_row():
    weight = torch.tensor([[1.0, -2, 3, -4], [10, 20, -30, 40]])
    assert masks.magnitude(weight, 0.5).tolist() == [[True] * 4, [False] * 4]
    norms = torch.tensor([3.5, 1, 1, 1])
    assert masks.wanda(weight, norms**2, 0.5).tolist() == [[False, True, True, False]] * 2
    assert masks.magnitude(weight, 0, (1, 4)).tolist() == [[True, True, True, False]] * 2


def test_ties_still_give_the_exact_count():
    assert masks.magnitude(torch.ones(5, 8), 0.3).sum() == 12
    assert masks.magnitude(torch.ones(5, 8), 0.5, (2, 4)).view(-1, 4).sum(1).tolist() == [2] * 10


@pytest.mark.parametrize(("pattern", "inputs"), [(None, 16), ((2, 4), 16), ((2, 3), 150)])
def test_sparsegpt_equals_optimal_brain_surgeon_column_by_column(pattern, inputs):
    weight, x = problem(inputs=inputs)
    hessian = x.T @ x
    result = masks.sparsegpt(weight, masks.inverse_factor(hessian), 0.5, pattern)
    hessian += 0.01 * hessian.diagonal().mean() * torch.eye(inputs)
    inverses = [hessian[j:, j:].inverse() for j in range(inputs)]
    costs = torch.stack([inverse[0, 0] for inverse in inverses])
    expected = weight.clone()
    removed = weight**2 / costs <= (weight**2 / costs).median()
    for j, inverse in enumerate(inverses):
        if pattern and j % pattern[1] == 0:
            group = slice(j, j + pattern[1])
            ranks = (expected[:, group] ** 2 / costs[group]).argsort(1).argsort(1)
            removed[:, group] = ranks < pattern[1] - pattern[0]
        expected[:, j:] -= (expected[:, j] * removed[:, j] / inverse[0, 0])[:, None] * inverse[0]
    assert torch.equal(result == 0, removed)
    assert torch.allclose(result, expected, atol=1e-6)


def test_sparsegpt_copes_with_fewer_tokens_than_inputs_and_dead_inputs():
    weight, x = problem()
    x = x[:2].float() * (torch.arange(16) > 3)
    result = masks.sparsegpt(weight.float(), masks.inverse_factor(x.T @ x), 0.5)
    assert result.isfinite().all() and (result == 0).sum() == 48


@pytest.mark.parametrize("family", tiny.FAMILIES)
@torch.no_grad()
def test_block_by_block_equals_the_whole_model(family):
    model = tiny.model(family).eval()
    outputs = []
    with blocks(model)[-1].register_forward_hook(lambda _block, _args, output: outputs.append(output)):
        model(TEXT[1][None])
    calibration = Calibration(model, TEXT, Monitor())
    calibration.advance(0), calibration.advance(1)
    assert torch.equal(calibration.hidden[1][0], outputs[0][0].squeeze(0))


@torch.no_grad()
def test_wanda_calibrates_each_block_on_the_pruned_ones_before_it():
    model = tiny.model().eval()
    expected = copy.deepcopy(model)
    pruning.prune_weights(model, "wanda", 0.5, None, TEXT, Monitor())
    for block in expected.model.layers:
        seen = {}
        layers = [layer for layer in block.modules() if isinstance(layer, torch.nn.Linear)]
        hooks = [one.register_forward_pre_hook(seen.__setitem__) for one in layers]
        expected(torch.stack(TEXT))
        for layer, hook in zip(layers, hooks, strict=True):
            scores = layer.weight.abs() * seen[layer][0].flatten(0, 1).norm(dim=0)
            layer.weight[scores <= scores.median(1, keepdim=True).values] = 0
            hook.remove()
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["llama", "gpt2", "phi3"])
@pytest.mark.parametrize("method", ["magnitude", "wanda", "sparsegpt"])
def test_patterns_run_along_the_inputs_and_all_else_is_left_alone(family, method):
    model = tiny.model(family).eval()
    before = copy.deepcopy(model.state_dict())
    pruning.prune_weights(model, method, 0.5, (2, 4), TEXT, Monitor())
    for name, weight in model.state_dict().items():
        if weight.ndim == 2 and (".layers." in name or ".h." in name):
            rows = weight.T if family == "gpt2" else weight
            assert (rows.reshape(-1, 4) == 0).sum(1).unique().tolist() == [2]
        else:
            assert torch.equal(weight, before[name])


def test_a_pattern_that_does_not_fit_changes_nothing():
    model = tiny.model(intermediate_size=132)
    with pytest.raises(StudioError, match="132 inputs"):
        pruning.prune_weights(model, "magnitude", 0.5, (4, 8), [], Monitor())
    assert all(matrix(layer).all() for _, layer in linears(blocks(model)))


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
@torch.no_grad()
def test_depth_drops_the_idle_block_and_generates_with_a_cache(family, tmp_path):
    model = tiny.model(family, num_hidden_layers=4).eval()
    for _, layer in linears(blocks(model)[1]):
        layer.weight.zero_()
    prompt, options = TEXT[0][None, :8], {"max_new_tokens": 6, "do_sample": False}
    logits, expected = model(prompt).logits, model.generate(prompt, use_cache=False, **options)
    changes, dropped = depth.prune_depth(model, depth.blocks_to_keep(model, 0.25), TEXT, Monitor())
    assert dropped == [1] and changes[1] == pytest.approx(0, abs=1e-6)
    model.save_pretrained(tmp_path)
    for pruned in (model, AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert len(blocks(pruned)) == 3 and torch.allclose(pruned(prompt).logits, logits, atol=1e-5)
        assert torch.equal(pruned.generate(prompt, use_cache=True, **options), expected)


def test_depth_keeps_the_order_of_sliding_and_full_blocks():
    assert depth.choose_blocks([9, 1, 8, 3, 7, 6], "sfsfsf", 4) == [0, 3, 4, 5]
    model = tiny.model("gemma2", num_hidden_layers=4).eval()
    depth.prune_depth(model, depth.blocks_to_keep(model, 0.5), TEXT, Monitor())
    assert model.config.layer_types == ["sliding_attention", "full_attention"]
    assert [block.self_attn.sliding_window for block in blocks(model)] == [8, None]


@pytest.mark.parametrize(("share", "word"), [(0.1, "none"), (0.9, "all")])
def test_depth_refuses_to_drop_nothing_or_everything(share, word):
    with pytest.raises(StudioError, match=f"is {word} of them"):
        depth.blocks_to_keep(tiny.model(), share)
