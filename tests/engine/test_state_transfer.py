"""The transfer of a heal over real gloo groups, whose members are threads."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_ft.codec import Codec, bytes_of
from lightning_ft.engine import donors
from lightning_ft.engine.state_transfer import CorruptTransfer, hand_over
from lightning_ft.membership.views import ReplicaId, View
from lightning_ft.transport import multicast
from lightning_ft.transport.channel import Channel, GroupBroken
from lightning_ft.transport.packing import Collection, pack, unpack
from tests.transport.threads import Ranks

LARGE = 30_000


class InOneView:
    """What `hand_over` asks of a member."""

    def __init__(self, group, view, key):
        self.run, self.view, self.codec = group.run, view, Codec(key)
        self.slot = view.slots[group.rank]
        self.leads = self.slot == view.leader

    def exchange(self, purpose, contribution):
        message = self.codec.dumps(contribution)
        return dict(zip(self.view.slots, map(self.codec.loads, self.run(lambda c: c.all_gather(message))), strict=True))


def heal(state, named, *, joiners, leader=0, key=b"key", full_mesh=True):
    """`named` is by slot, with gaps. Returns what each joiner has received or raised."""
    view = View(0, 0, tuple(ReplicaId(slot, 0) for slot in sorted(named)), tuple(joiners), leader, ())

    def take_part(group):
        member = InOneView(group, view, key)
        try:
            return hand_over(member, state if member.leads else None, lambda: named[member.slot])
        except (CorruptTransfer, GroupBroken) as error:
            group.interrupt("it has ended")
            return error

    with Ranks(len(named), full_mesh=full_mesh) as ranks, ThreadPoolExecutor(len(named)) as pool:
        outcomes = dict(zip(view.slots, pool.map(take_part, ranks.groups), strict=True))
    return [outcomes[slot] for slot in joiners]


def weights():
    return {name: torch.randn(LARGE) for name in "abcdef"}


def assert_same(received, state):
    torch.testing.assert_close(received.state, state, rtol=0, atol=0, check_stride=True)


@pytest.fixture
def sent(monkeypatch):
    """The sizes of the messages that each rank has sent."""
    sizes, transfer = {}, Channel.transfer

    def counted(channel, sends=(), receives=()):
        for _, tensor in sends:
            sizes.setdefault(channel.rank, []).append(tensor.nbytes)
        transfer(channel, sends, receives)

    monkeypatch.setattr(Channel, "transfer", counted)
    monkeypatch.setattr(donors, "_PIECE_BYTES", 50_000)
    monkeypatch.setattr(multicast, "_BATCH_BYTES", 210_000)
    return sizes


@pytest.mark.parametrize("full_mesh", [True, False])
def test_three_donors_send_a_third_each(sent, full_mesh):
    own = weights()
    state, places = {"named": own, "average": torch.randn(LARGE)}, weights()
    named = {0: places, 2: copy.deepcopy(own), 3: own, 5: {}, 6: copy.deepcopy(own)}
    for received in heal(state, named, joiners=[0, 5], leader=3, full_mesh=full_mesh):
        assert_same(received, state)
        assert received.donors == [3, 6, 2]
    torch.testing.assert_close(places, own, rtol=0, atol=0)
    thirds = dict.fromkeys([1, 2, 4], pytest.approx(2 * received.bytes / 3, abs=32))
    assert {rank: sum(sizes) for rank, sizes in sent.items()} == thirds


def test_many_joiners_without_a_mesh_are_reached_over_the_leaders_tree(sent):
    own = weights()
    named = {0: own, 1: own} | {slot: {} for slot in range(2, 11)}
    for received in heal(own, named, joiners=range(2, 11), full_mesh=False):
        assert_same(received, own)
    assert sum(sent[0]) == 4 * received.bytes, "once to each of its neighbours, a guest among them"


@pytest.mark.parametrize(
    "change",
    [lambda own: own["a"][7:8].neg_(), lambda own: own.pop("a"), lambda own: own.update(a=own["a"].double())],
    ids=["one value", "absent", "another dtype"],
)
def test_what_differs_on_a_follower_comes_from_the_leader(sent, change):
    own = weights()
    change(theirs := copy.deepcopy(own))
    for received in heal(own, {0: own, 1: theirs, 2: weights(), 3: {}}, joiners=[2, 3]):
        assert_same(received, own)
    assert 0 < sum(map(sum, sent.values())) - 2 * received.bytes <= 2 * own["a"].nbytes


@pytest.mark.parametrize("which", ["large", "packed", "skeleton", "sent again"])
def test_a_bit_that_flips_on_the_way_is_caught(monkeypatch, which):
    own, transfer = {"a": torch.randn(LARGE)}, Channel.transfer
    from_leader = []

    def flipping(channel, sends=(), receives=()):
        transfer(channel, sends, receives)
        for tensor in (tensor for peer, tensor in receives if peer == 0):
            from_leader.append(tensor)
            if len(from_leader) == ["large", "packed", "skeleton", "sent again"].index(which) + 1:
                bytes_of(tensor)[-1:] ^= 1

    monkeypatch.setattr(Channel, "transfer", flipping)
    (error,) = heal([own, torch.ones(4)], {0: own, 1: {}, 2: {}}, joiners=[2], key=None)
    assert isinstance(error, CorruptTransfer)


@pytest.mark.parametrize("key", [b"key", None], ids=["signed", "plain"])
def test_small_tensors_of_every_kind_arrive_as_they_were_in_one_message(sent, key):
    dtypes = [torch.bool, torch.int8, torch.uint16, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.complex128]
    image, number = torch.randn(2, 3, 4, 5), torch.randn(3, dtype=torch.complex64)
    state = [torch.rand(size % 5).mul(100).to(dtype) for size in range(40) for dtype in dtypes]
    state += [torch.tensor(1.0), image, image.permute(0, 2, 3, 1), torch.randn(4, 1).T, image[0]]
    state += [torch.randn(4, 3, 1, 1).to(memory_format=torch.channels_last), torch.ones(2, requires_grad=True)]
    gapped = [image[:, 1], image[0, 0, 0].expand(3, 5), number, number.conj(), number.conj().imag]
    (received,) = heal([state, gapped, image.detach()], {0: {}, 1: {}}, joiners=[1], key=key)
    for theirs, ours in zip(received.state[0], state, strict=True):
        assert (theirs.dtype, theirs.shape, theirs.stride()) == (ours.dtype, ours.shape, ours.stride())
        assert torch.equal(bytes_of(theirs), bytes_of(ours))
        assert theirs.untyped_storage().nbytes() == ours.nbytes, "its memory is its own"
    torch.testing.assert_close(received.state[1], gapped, rtol=0, atol=0)
    assert len(set(map(id, received.state[0]))) == len(state) and received.state[2] is received.state[0][-6]
    assert len(sent[0]) == 2, "and one for the skeleton"


def test_ten_times_the_tensors_take_no_more_calls_of_torch():
    def operations(count):
        state = [torch.ones(4, dtype=dtype) for _ in range(count) for dtype in (torch.float32, torch.int64)]
        collection = Collection()
        with Counting() as counter:
            for tensor in state:
                collection.add(tensor)
            _, blocks = collection.sort()
            assert len(unpack(blocks, pack(blocks, collection.tensors), {})) == len(state)
        return counter.count

    assert 0 < operations(100) == operations(1000)


def test_half_precision_is_packed_under_autocast():
    collection = Collection()
    index = collection.add(tensor := torch.arange(3, dtype=torch.float16))
    _, blocks = collection.sort()
    with torch.autocast("cpu"):
        received = unpack(blocks, pack(blocks, collection.tensors), {})[index]
    torch.testing.assert_close(received, tensor, rtol=0, atol=0)


class Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += 1
        return operation(*args, **kwargs or {})
