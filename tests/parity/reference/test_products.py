import pytest
import torch
from torch import nn

from parity.reference.products import speed_up_products


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("rows", [0, 1, 37])
@torch.no_grad()
def test_a_large_product_is_pytorchs(rows, bias):
    torch.manual_seed(0)
    linear, given = nn.Linear(800, 800, bias), torch.randn(1, 800, rows).transpose(1, 2)
    linear.weight = nn.Parameter(linear.weight.T)  # as a patch may leave it
    expected = linear(given)
    speed_up_products(linear)
    assert type(linear) is not nn.Linear or not torch.backends.mkldnn.is_available()
    torch.testing.assert_close(linear(given), expected)


def test_a_large_product_keeps_its_gradients():
    torch.manual_seed(0)
    linear, given = nn.Linear(800, 800), torch.randn(1, 5, 800, requires_grad=True)

    def gradients():
        return torch.autograd.grad(linear(given).square().sum(), [given, linear.weight], materialize_grads=True)

    expected = gradients()
    speed_up_products(linear)
    torch.testing.assert_close(gradients(), expected)
