import pytest
import torch
import torch.nn.functional as F

from keenvl.modeling import losses
from tests.support.tiny import prompts


def test_the_chunked_loss_is_cross_entropy(monkeypatch):
    monkeypatch.setattr(losses, "_CHUNK", 3 * 11)
    logits, labels = torch.randn(2, 9, 11, requires_grad=True), torch.randint(11, (2, 9))
    labels[0, :4] = -100
    ours, share = losses.next_token_loss(logits, labels, None, None)
    expected = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    torch.testing.assert_close(
        (ours, *torch.autograd.grad(ours, logits)), (expected, *torch.autograd.grad(expected, logits))
    )
    assert share == 1


def test_a_batch_without_labels_has_a_loss_of_zero():
    logits = torch.randn(1, 3, 5, requires_grad=True)
    loss, _ = losses.next_token_loss(logits, torch.full((1, 3), -100), None, None)
    assert loss == 0
    assert not torch.autograd.grad(loss, logits)[0].any()


@pytest.fixture
def weighted(ernie):
    model = ernie.load().train()
    text = model.config.text_config
    text.router_aux_loss_coef, text.router_z_loss_coef, text.router_orthogonality_loss_coef = 0.1, 0.02, 3.0
    return model


def test_router_losses_by_modality_without_padding(ernie, weighted):
    inputs = ernie.inputs(*prompts("ernie")["padded"])
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"].cumsum(1) <= 1, -100)
    out = weighted(**inputs, labels=labels, output_router_logits=True)
    stock = ernie.stock(**inputs, output_router_logits=True)

    balance = z = orthogonality = 0
    for logits, layer in zip(stock.router_logits, ernie.stock.model.language_model.layers[1:], strict=True):
        for modality, group in enumerate((layer.mlp.text_moe, layer.mlp.vision_moe)):
            own = logits[((inputs["moe_mm_token_type_ids"] == modality) & inputs["attention_mask"].bool()).flatten()]
            picks = own.topk(2).indices.flatten().bincount(minlength=6) / len(own)
            balance += 6 * (picks * own.softmax(-1).mean(0)).sum() / 2
            z += own.logsumexp(-1).square().mean() / 2
            directions = group.gate.weight / group.gate.weight.norm(dim=1, keepdim=True)
            orthogonality += (directions @ directions.T - torch.eye(6)).square().mean() / 2
    torch.testing.assert_close(out.aux_loss, balance)
    language = ernie.stock(**inputs, labels=labels).loss
    torch.testing.assert_close(out.loss, language + 0.1 * balance + 0.02 * z + 3 * orthogonality)


@pytest.mark.parametrize("reentrant", [True, False])
def test_router_losses_survive_gradient_checkpointing(ernie, weighted, reentrant):
    inputs = ernie.inputs(*prompts("ernie")["padded"])

    def router_gradients():
        weighted.zero_grad()
        weighted(**inputs, output_router_logits=True).aux_loss.backward()
        return [weight.grad for name, weight in weighted.named_parameters() if name.endswith("gate.weight")]

    expected = router_gradients()
    weighted.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": reentrant})
    assert all(gradient.any() for gradient in expected)
    torch.testing.assert_close(router_gradients(), expected)


def test_accumulation_does_not_multiply_the_router_losses(ernie, weighted):
    inputs = ernie.inputs(*prompts("ernie")["pictures"])
    inputs |= {"labels": inputs["input_ids"], "output_router_logits": True}
    count = inputs["input_ids"].numel() - 1
    torch.testing.assert_close(4 * weighted(**inputs, num_items_in_batch=4 * count).loss, weighted(**inputs).loss)


def test_a_loss_function_of_the_users_is_used(ernie):
    model, ids = ernie.load(), torch.tensor([[5, 6, 7]])
    model.loss_function = lambda logits, labels, **unused: logits.sum() + labels.sum()
    out = model(ids, labels=ids)
    assert out.loss == out.logits.sum() + 18


def test_the_loss_has_a_second_derivative():
    logits, labels = torch.randn(2, 5, 7, requires_grad=True), torch.randint(7, (2, 5))

    def curvature(loss):
        (gradient,) = torch.autograd.grad(loss, logits, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), logits)

    expected = curvature(F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()))
    torch.testing.assert_close(curvature(losses.next_token_loss(logits, labels, None, None)[0]), expected)


def test_one_group_of_experts_has_transformers_balance_loss(tiny_of):
    tiny = tiny_of("qwen3_vl_moe")
    inputs = tiny.inputs(*prompts(tiny.family)["padded"])
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"].cumsum(1) <= 1, -100)
    ours, stock = (model(**inputs, output_router_logits=True) for model in (tiny.model, tiny.stock))
    torch.testing.assert_close((ours.aux_loss, ours.loss), (stock.aux_loss, stock.loss))
