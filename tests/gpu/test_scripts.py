"""`start_method="auto"` in a program that starts CUDA between its calls."""

from tests.gpu.runs import needs_a_gpu
from tests.harness import read_events
from tests.plugin.test_scripts import write
from tests.programs import run_python
from tests.supervisor.test_warm import give_a_role, warmed

PROGRAM = """
from lightning_ft import Fault, FaultInjector, FaultTolerantStrategy

def fit(model, *faults):
    strategy = FaultTolerantStrategy(
        process_group_backend="gloo", parallel_devices=[torch.device("cuda", 0)] * 2, batch_policy="wait"
    )
    options = QUIET | {"accelerator": "cuda", "devices": 1, "deterministic": True, "enable_checkpointing": False}
    L.Trainer(strategy=strategy, callbacks=[FaultInjector(faults)], **options).fit(model)

note("starts", "once")
L.seed_everything(0)
model, reference = Net(), Net()
reference.load_state_dict(model.state_dict())
for each in (model, reference, reference):
    fit(each)
L.utilities.rank_zero_only(note)("starts", "forked")
fit(model.cuda(), Fault(0, 2))
assert model._steps == 8 and all(map(torch.equal, model.parameters(), reference.parameters()))
"""


@needs_a_gpu
def test_auto_forks_until_cuda_has_started_and_then_runs_the_script(tmp_path):
    run_python(tmp_path, write(tmp_path, PROGRAM))
    assert (tmp_path / "starts").read_text() == "once forked once once once "
    assert len(read_events(tmp_path, "healed")) == 1


@needs_a_gpu
def test_a_warm_process_waits_before_it_takes_memory_on_a_device(tmp_path, capfd):
    program = "import torch\nassert torch.cuda.is_available()\nprint(torch.ones(3, device='cuda').sum().item())"
    with warmed(tmp_path, program) as (process, warmth):
        assert warmth.obstacle == "starts CUDA in line 4 of train.py"
        assert give_a_role(process).wait() == 0
    assert capfd.readouterr().out == "3.0\n"
