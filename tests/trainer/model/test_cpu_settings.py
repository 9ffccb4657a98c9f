from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from clusterctl.trainer.model import cpu


def test_short_attention_stays_in_fp32_both_ways_and_leaves_the_setting_as_it_was(request):
    matmul, seen = torch.backends.mkldnn.matmul, []
    x = torch.randn(1, 2, 40, 64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "none"
    expected = scaled_dot_product_attention(x, x, x, is_causal=True)
    gradient = torch.autograd.grad(expected.square().sum(), x)

    matmul.fp32_precision = "bf16"
    found = cpu.attention(x, x, x, is_causal=True)
    seen.append(matmul.fp32_precision)
    found.grad_fn.register_prehook(lambda _: seen.append(matmul.fp32_precision))
    assert_close((found, torch.autograd.grad(found.square().sum(), x)), (expected, gradient), rtol=0, atol=0)
    assert [*seen, matmul.fp32_precision] == ["bf16", "none", "bf16"]
