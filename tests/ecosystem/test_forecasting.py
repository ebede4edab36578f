"""Unmodified pytorch-forecasting, which uses `lightning.pytorch`, and neuralforecast, which uses the old name."""

import lightning.pytorch
import numpy as np
import pandas as pd
import pytest
import pytorch_lightning
import torch
from neuralforecast import NeuralForecast, models
from pytorch_forecasting import DeepAR, NBeats, TemporalFusionTransformer, TimeSeriesDataSet

from tests.ecosystem.runs import follows_ddp_and_keeps_its_bits, options_for


def series():
    steps = np.arange(32)
    return pd.concat(
        pd.DataFrame({"unique_id": str(number), "ds": steps, "y": np.sin(steps / 3 + number) + 2})
        for number in range(8)
    ).reset_index(drop=True)


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        pytest.param(NBeats, {"widths": [8, 8]}, id="NBeats-quick"),
        pytest.param(TemporalFusionTransformer, {"hidden_size": 4}, id="TemporalFusionTransformer"),
        pytest.param(DeepAR, {"hidden_size": 4}, id="DeepAR"),
    ],
)
def test_pytorch_forecasting(tmp_path, kind, sizes):
    lengths = {"max_encoder_length": 8, "max_prediction_length": 2}
    data = TimeSeriesDataSet(series(), "ds", "y", ["unique_id"], time_varying_unknown_reals=["y"], **lengths)
    last = TimeSeriesDataSet.from_dataset(data, series(), predict=True)
    trained = {}

    def train(mode):
        options = options_for(tmp_path, mode, lightning.pytorch)
        # Adam would magnify rounding where a gradient is next to nothing.
        trained[mode] = model = kind.from_dataset(data, dropout=0.0, optimizer="sgd", learning_rate=0.01, **sizes)
        loaders = data.to_dataloader(batch_size=8), last.to_dataloader(train=False, batch_size=2)
        lightning.pytorch.Trainer(max_epochs=2, **options).fit(model, *loaders)
        return model.state_dict()

    follows_ddp_and_keeps_its_bits(tmp_path, train)

    def predict(**options):
        batches = last.to_dataloader(train=False, batch_size=1)
        options = options_for(tmp_path, "healthy", lightning.pytorch) | options
        del options["callbacks"]  # It brings its own.
        return trained["healthy"].predict(batches, mode="raw", return_index=True, trainer_kwargs=options)

    # As under ddp, its callback leaves the caller with rank 0's part.
    ours, whole = predict(), predict(strategy="auto", devices=1)
    assert list(ours.index.unique_id) == list(whole.index.unique_id[::2])
    if kind is not DeepAR:  # It draws samples.
        torch.testing.assert_close(ours.output.prediction, whole.output.prediction[::2])


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        pytest.param(models.MLP, {"hidden_size": 8}, id="MLP-quick"),
        pytest.param(models.NHITS, {"mlp_units": [[8, 8]] * 3}, id="NHITS"),
        pytest.param(models.LSTM, {"encoder_hidden_size": 4, "decoder_hidden_size": 4}, id="LSTM"),
    ],
)
def test_neuralforecast(tmp_path, kind, sizes):
    def train(mode):
        # Without a sample of windows, whose random numbers would not be ddp's.
        steps = {"max_steps": 12, "val_check_steps": 4, "batch_size": 1, "windows_batch_size": None}
        options = options_for(tmp_path, mode, pytorch_lightning) | {"optimizer": torch.optim.SGD}
        forecast = NeuralForecast([kind(h=2, input_size=8, **sizes, **steps, **options)], freq=1)
        forecast.fit(series(), val_size=2)
        if mode == "ddp":  # whose caller would get half of the series
            forecast.models[0].trainer_kwargs.update(strategy="auto", devices=1)
        return forecast.models[0].state_dict() | {"forecast": torch.tensor(forecast.predict()[kind.__name__].values)}

    follows_ddp_and_keeps_its_bits(tmp_path, train)
