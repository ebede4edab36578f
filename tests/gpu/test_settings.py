"""Settings of torch and of optimizers that look different on a GPU."""

import multiprocessing

import pytest
import torch

from tests.gpu.runs import Noisy, fit, needs_a_gpu
from tests.harness import assert_bit_equal
from tests.plugin.oracles import assert_both_replaced, kills

pytestmark = needs_a_gpu


@pytest.mark.parametrize("on_the_gpu", [True, False])
def test_a_rate_that_is_a_tensor_stays_where_it_was_made_and_is_no_divergence(tmp_path, on_the_gpu):
    class TensorRate(Noisy):
        def configure_optimizers(self):
            rate = torch.tensor(0.02, device=self.device if on_the_gpu else "cpu")
            optimizer = torch.optim.AdamW(self.parameters(), rate, fused=on_the_gpu or None, foreach=False)
            decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [optimizer], [{"scheduler": decay, "interval": "step"}]

        def on_train_batch_end(self, *args):
            rate = self.trainer.optimizers[0].param_groups[0]["lr"]
            assert rate.device == (self.device if on_the_gpu else torch.device("cpu"))

    healthy = fit(tmp_path / "healthy", "nccl", TensorRate, replicas=2)
    faulty = fit(tmp_path / "faulty", "nccl", TensorRate, replicas=2, callbacks=kills())
    assert_both_replaced(faulty)
    assert_bit_equal(faulty, healthy)


def test_the_newer_tf32_settings_get_past_lightnings_advice_on_tensor_cores(tmp_path):
    class Checks(Noisy):
        def on_train_start(self):
            assert torch.backends.cuda.matmul.fp32_precision == "tf32"

    def program():  # in a process of its own, since no setter brings torch's first state back
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        fit(tmp_path, "nccl", Checks, replicas=2, max_epochs=1)

    (process := multiprocessing.get_context("fork").Process(target=program)).start()
    process.join()
    assert process.exitcode == 0
