"""Ranks the modules of models that real quantisers have changed."""

import copy

import pytest
import torch
from harness import TESTS
from torch import nn

import whynan


def with_torchao(model):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model, Int8WeightOnlyConfig())


def with_bitsandbytes(model):
    from bitsandbytes.nn import Linear8bitLt

    for index, layer in enumerate(model):
        if isinstance(layer, nn.Linear):
            model[index] = Linear8bitLt(layer.in_features, layer.out_features, has_fp16_weights=False)
            model[index].load_state_dict(layer.state_dict())
    model.to("cpu")


def model_with_outliers():
    """In layer 3, a large weight for an input that is always 0 leaves few levels for the others."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Dropout(), nn.ReLU(), nn.Linear(64, 64), nn.Linear(64, 16))
    with torch.no_grad():
        model[0].bias[0] = -100
        model[3].weight[:, 0] = 20
    return model


def error_of(model, original, batch):
    with torch.no_grad():
        reference = original.eval()(batch)
        return float((model.eval()(batch) - reference).norm() / reference.norm())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("quantise", [with_torchao, with_bitsandbytes])
def test_the_layer_with_outliers_is_the_one_to_keep(quantise, monkeypatch):
    monkeypatch.syspath_prepend(TESTS.parent / "build" / "quantisers")
    model, batch = model_with_outliers(), torch.randn(32, 64)
    quantised, layers = copy.deepcopy(model), list(model)
    quantise(quantised)
    ranking = whynan.rank_quantised(model, quantised, batch)
    assert list(model) == layers and all(module.training for module in model.modules())

    assert ranking.keep == ["3"] and {module.name for module in ranking.modules} == {"0", "3", "4"}
    assert ranking.modules[0].error > 0.2 and 0 < ranking.modules[1].error < 0.04
    assert ranking.error == pytest.approx(error_of(quantised, model, batch))
    quantised[3] = model[3]
    assert ranking.error_after == pytest.approx(error_of(quantised, model, batch))


def test_a_model_against_itself_is_refused():
    model = model_with_outliers()
    with pytest.raises(ValueError, match="the same"):
        whynan.rank_quantised(model, copy.deepcopy(model), torch.randn(2, 64))
