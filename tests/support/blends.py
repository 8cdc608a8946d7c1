"""The blend's formula in plain torch and float64."""

import torch

from tests.support.models import weights


def exact_blend(checkpoints, family, domain_scale=1, scale=1, further=()):
    """`further` are models, each with its scale."""
    base, trained = weights(family.base), [weights(each) for each in checkpoints]
    others = [(weights(folder), share) for folder, share in [(family.instruct, scale), *further]]
    blend = {}
    for name, origin in base.items():
        origin, mean = origin.double(), sum(each[name].double() for each in trained) / len(trained)
        residuals = sum(share * (theirs[name].double() - origin) for theirs, share in others)
        blend[name] = origin + domain_scale * (mean - origin) + residuals
    return blend


def assert_close(actual, exact):
    """As one rounding leaves it: within half a step of its dtype, and fp32's own error."""
    assert actual.keys() == exact.keys()
    for name, tensor in actual.items():
        half_a_step = 2.0 ** exact[name].abs().log2().floor() * torch.finfo(tensor.dtype).eps / 2
        assert ((tensor.double() - exact[name]).abs() <= half_a_step + 4e-9 + 1e-7 * exact[name].abs()).all(), name
