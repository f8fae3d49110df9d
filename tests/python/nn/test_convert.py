"""kernjit.nn.convert, and its report."""

import pytest
import torch

from kernjit import nn


def test_convert(device):
    model = torch.nn.Sequential(
        torch.nn.Linear(8, 8), torch.nn.Linear(8, 8), torch.nn.MultiheadAttention(8, 1)
    )
    parameters, keys = list(model.parameters()), list(model.state_dict())
    assert nn.convert(model, skip=lambda name, layer: name == "1") is model
    assert [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)] == ["0"]
    assert list(map(id, model.parameters())) == list(map(id, parameters)) and list(model.state_dict()) == keys


@pytest.mark.filterwarnings("error")
def test_convert_reports_the_share_that_it_reached(caplog, capsys):
    with torch.device("meta"):
        model = torch.nn.ModuleDict(
            {
                "skipped": torch.nn.Linear(8, 4),
                "experts": torch.nn.ParameterDict({"up": torch.empty(4, 8, 8)}),
                "tokens": torch.nn.Embedding(4, 8),
                "positions": torch.nn.Embedding(100, 8),
                "norm": torch.nn.LayerNorm(8),
                "lazy": torch.nn.LazyLinear(8),
                "first": torch.nn.Linear(8, 8),
                "second": torch.nn.Linear(8, 8),
                "head": torch.nn.Linear(8, 4),
            }
        )
    model.head.weight, model.second.weight = model.tokens.weight, model.first.weight
    with caplog.at_level("INFO", "kernjit"):
        nn.convert(model, skip=lambda name, layer: name == "skipped")
    assert nn.coverage(model) == (96, {"experts.up": 256, "skipped.weight": 32})
    assert caplog.messages == [
        "FP8 layers hold 25.0% of the model's matrix weights; the largest of the rest is experts.up"
    ]
    assert capsys.readouterr() == ("", "")
    assert nn.coverage(model.first).share == 1 and nn.coverage(model.norm).share == 0
