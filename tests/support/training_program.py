"""Small trainings, healthy and faulty: rankrun -n 3 training_program.py NAME...

HEALTHY has those that look wrong to a careless check, and must get no finding. The name `healthy` runs
them all. Each takes 2 or more ranks, in a process group that `main` makes. DEVICE=cuda runs them on a GPU,
and BACKEND names the group's.
"""

import contextlib
import copy
import os
import sys
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

DEVICE = os.environ.get("DEVICE", "cpu")
STEPS = int(os.environ.get("STEPS", "10"))
NAN, INF = float("nan"), float("inf")
HEALTHY, FAULTY = {}, {}


def healthy(function):
    return HEALTHY.setdefault(function.__name__, function)


def faulty(function):
    return FAULTY.setdefault(function.__name__, function)


def rank():
    return dist.get_rank()


def net(seed=0, width=8, dropout=0.0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 1)).to(DEVICE)


def sgd(model, lr=0.05):
    return torch.optim.SGD(model.parameters(), lr=lr)


def batches(seed=None, count=STEPS):
    """Each rank has its own, unless a seed is given."""
    generator = torch.Generator().manual_seed(100 + rank() if seed is None else seed)
    return list(torch.randn(count, 6, 4, generator=generator).to(DEVICE))


def dataset(seed=0, per_rank=24):
    generator = torch.Generator().manual_seed(seed)
    return TensorDataset(torch.randn(per_rank * dist.get_world_size(), 4, generator=generator))


def square(output):
    return output.float().pow(2).mean()


def train(model, optimizer, data, loss_of=square, before_step=lambda: None):
    for batch in data:
        optimizer.zero_grad()
        loss_of(model((batch[0] if isinstance(batch, list) else batch).to(DEVICE))).backward()
        before_step()
        optimizer.step()


def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= dist.get_world_size()


def train_by_hand(model, data):
    train(model, sgd(model), data, before_step=lambda: average(one.grad for one in model.parameters()))


def mesh():
    return dist.device_mesh.init_device_mesh(DEVICE, (dist.get_world_size(),))


def fsdp2(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=mesh())


@healthy
def plain_ddp():
    model, data = DDP(net(dropout=0.1)), dataset()
    sampler, optimizer = DistributedSampler(data), sgd(model)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        train(model, optimizer, DataLoader(data, 6, sampler=sampler))


@healthy
def all_reduce_by_hand():
    train_by_hand(net(), batches())


@healthy
def sharded():
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.optim import ZeroRedundancyOptimizer

    device = torch.empty(0, device=DEVICE).device
    for keeps in (False, True):
        model = FullyShardedDataParallel(net(), use_orig_params=keeps, device_id=device)
        train(model, sgd(model), DataLoader(dataset(rank()), 6))
    model = fsdp2(net())
    train(model, sgd(model), DataLoader(dataset(rank()), 6))
    model = DDP(net())
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam), batches())


@healthy
def optimizer_sharded_by_hand():
    """Rank 0 alone has the new parameters when the step ends."""
    model = DDP(net())
    optimizer = sgd(model, lr=0.05 * (rank() == 0))
    for batch in batches():
        train(model, optimizer, [batch])
        for parameter in model.parameters():
            dist.broadcast(parameter.data, 0)


@healthy
def tensor_parallel():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {"0": ColwiseParallel(), "3": RowwiseParallel()}
    model = parallelize_module(net(width=2 * dist.get_world_size()), mesh(), plan)
    train(model, torch.optim.SGD(model.parameters(), lr=0.05, foreach=False), DataLoader(dataset(), 6))


@healthy
def tensor_parallel_by_hand():
    def loss_of(part):
        whole = part.detach().clone()
        dist.all_reduce(whole)
        return square(whole + (part - part.detach()))

    model = net(seed=rank())
    train(model, sgd(model), DataLoader(dataset(), 6), loss_of)


@healthy
def pipeline_parallel():
    """The stages have one shape, and each reads the same loader."""
    torch.manual_seed(rank())
    stage, is_last = nn.Linear(4, 4).to(DEVICE), rank() == dist.get_world_size() - 1
    optimizer = sgd(stage)

    def receive(peer):
        dist.recv(tensor := torch.empty(6, 4, device=wire), peer)
        return tensor.to(DEVICE)

    wire = "cpu" if dist.get_backend() == "gloo" else DEVICE
    for (batch,) in DataLoader(dataset(), 6):
        optimizer.zero_grad()
        given = (receive(rank() - 1) if rank() else batch.to(DEVICE)).requires_grad_()
        output = stage(given)
        if is_last:
            square(output).backward()
        else:
            dist.send(output.detach().to(wire), rank() + 1)
            output.backward(receive(rank() + 1))
        if rank():
            dist.send(given.grad.to(wire), rank() - 1)
        optimizer.step()


@healthy
def each_takes_its_part_of_one_batch():
    class Part(nn.Sequential):
        def forward(self, batch):
            return super().forward(batch[rank() % len(batch)])

    model = DDP(Part(net()))
    train(model, sgd(model), batches(seed=1))


@healthy
def post_local_sgd():
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as hooks
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    model = DDP(net())
    state = hooks.PostLocalSGDState(None, dist.new_subgroups(1)[0], start_localSGD_iter=2)
    model.register_comm_hook(state, hooks.post_localSGD_hook)
    train(model, PostLocalSGDOptimizer(sgd(model), PeriodicModelAverager(50, warmup_steps=2)), batches())


@healthy
def local_sgd_by_hand():
    """It begins with shared gradients, so the parameters are seen equal before they part."""
    model, shares = net(), iter([True] * 3 + [False] * STEPS)

    def communicate():
        average([one.grad for one in model.parameters()] if next(shares) else [torch.ones(1, device=DEVICE)])

    train(model, sgd(model), batches(), before_step=communicate)
    average(one.data for one in model.parameters())


@healthy
def no_sync():
    """First to accumulate, then for local steps."""
    model = DDP(net())
    optimizer = sgd(model)
    for step, batch in enumerate(batches()):
        with model.no_sync() if step % 2 == 0 else contextlib.nullcontext():
            square(model(batch)).backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    for batch in batches():
        with model.no_sync():
            square(model(batch)).backward()
        optimizer.step()


@healthy
def uneven_inputs():
    model = DDP(net())
    with model.join():
        train(model, sgd(model), batches(count=3 + 7 * (rank() > 0)))


@healthy
def ignored_parameters():
    model = net(seed=rank())
    DDP._set_params_and_buffers_to_ignore_for_model(model, ["3.weight", "3.bias"])
    model = DDP(model)
    train(model, sgd(model), batches())


@healthy
def frozen_parameters():
    model = net()
    model[0].requires_grad_(False)
    model = DDP(model)
    model.module[0].weight += rank()
    train(model, sgd(model), batches())


@healthy
def several_optimizers():
    maker, critic = DDP(net(1)), DDP(nn.Linear(1, 1).to(DEVICE))
    first, second, third = sgd(critic), sgd(maker.module[0]), sgd(maker.module[3])
    for batch in batches():
        train(critic, first, [maker.module(batch).detach()] * 2)
        maker.zero_grad()
        square(critic(maker(batch))).backward()
        second.step()
        third.step()


@healthy
def a_model_for_each_group():
    group = [dist.new_group(list(range(odd, dist.get_world_size(), 2))) for odd in (0, 1)][rank() % 2]
    model = DDP(net(seed=rank() % 2), process_group=group)
    train(model, sgd(model), batches(seed=rank() // 2))


@healthy
def unrelated_models():
    """They get the same data. The second's gradient does not even depend on its parameters."""
    for model in net(seed=rank()), nn.Linear(4, 1).to(DEVICE):
        train(model, sgd(model), DataLoader(dataset(), 6), torch.sum, dist.barrier)
    model = net()
    train(model, sgd(model), DataLoader(dataset(), 6))


@healthy
def evaluation_on_one_rank():
    """It also trains a probe, on a copy of the model."""
    model = DDP(net())
    optimizer = sgd(model)
    for batch in batches():
        train(model, optimizer, [batch])
        if rank() == 0:
            with torch.no_grad():
                model.module(batch * NAN)
            probe = copy.deepcopy(model).module
            train(probe, sgd(probe), [batch] * 2)


@healthy
def each_rank_tunes_its_own_copy_afterwards():
    model = DDP(net())
    train(model, sgd(model), batches(count=6))
    train(model.module, sgd(model), batches(count=12))


@healthy
def skipped_steps_of_a_scaler():
    for is_fused in (False, True):
        model, scaler = DDP(net()), torch.amp.GradScaler(DEVICE, init_scale=2.0**20, growth_interval=2)
        optimizer = torch.optim.Adam(model.parameters(), fused=is_fused)
        for batch in batches(count=STEPS + 8):
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.float16):
                loss = square(model(batch))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() < 2.0**20


@healthy
def bad_batches_that_the_program_skips():
    model = DDP(net())
    optimizer = sgd(model)
    for step, batch in enumerate(batches()):
        optimizer.zero_grad()
        square(model(batch * (NAN if step % 4 == rank() else 1))).backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()


@healthy
def masks_and_padding():
    class Masked(nn.Sequential):
        def forward(self, batch):
            return super().forward(batch[:, :4].softmax(1) + batch[:, 4:].nan_to_num())

    model = DDP(Masked(net()))
    odd = torch.tensor([-INF, 0, 0, 0, NAN, 0, 0, 0]).to(DEVICE)
    train(model, sgd(model), [batch.repeat(1, 2) + odd for batch in batches()])


@healthy
def constant_batch_of_a_benchmark():
    model = DDP(net())
    train(model, sgd(model), batches(seed=1, count=2) * STEPS)


@healthy
def same_indices_into_own_data():
    model = DDP(net())
    train(model, sgd(model), DataLoader(dataset(seed=rank()), 6, shuffle=True))


@healthy
def validation_that_is_unsharded_or_repeats():
    """A DistributedSampler shuffles by default, and nobody calls set_epoch on one for validation."""
    model, data = DDP(net()), dataset()
    optimizer, checks = (
        sgd(model),
        [DataLoader(data, 6), DataLoader(data, 6, sampler=DistributedSampler(data))],
    )
    for epoch in range(4):
        train(model, optimizer, batches(seed=10 * epoch + rank(), count=2))
        for loader in checks:
            for (batch,) in loader:
                with torch.no_grad():
                    model(batch.to(DEVICE))


@healthy
def order_that_may_repeat():
    """No shuffling is asked for, or a model is new, or a few steps came before the first epoch."""
    data = dataset(per_rank=48)
    model = DDP(net())
    optimizer, loader = sgd(model), DataLoader(data, 12, sampler=DistributedSampler(data, shuffle=False))
    for _ in range(3):
        train(model, optimizer, loader)
    loader = DataLoader(data, 12, sampler=DistributedSampler(data))
    for _ in range(3):
        train(model, sgd(model), loader)
    train(model, optimizer, (batch for _, batch in zip(range(2), loader, strict=False)))
    train(model, optimizer, loader)


@faulty
def bypassed_wrapper():
    model = DDP(net())
    train(model.module, sgd(model), batches())


@faulty
def edited_on_one_rank():
    model = DDP(net())
    optimizer = sgd(model)
    train(model, optimizer, batches(count=6))
    model.module[3].bias.data += rank() == 1
    train(model, optimizer, batches(count=3))


@faulty
def never_broadcast():
    train_by_hand(net(seed=rank()), batches())


@faulty
def same_seed():
    """Their dropout differs."""
    model = DDP(net(dropout=0.5))
    torch.manual_seed(rank())
    train(model, sgd(model), batches(seed=1))


@faulty
def two_ranks_share_data():
    model = DDP(net())
    train(model, sgd(model), batches(seed=rank() // 2))


@faulty
def no_sampler_under_fsdp():
    model = fsdp2(net())
    train(model, sgd(model), DataLoader(dataset(), 6))


@faulty
def no_sampler_by_hand():
    train_by_hand(net(), DataLoader(dataset(), 6))


@faulty
def no_set_epoch():
    model, data = DDP(net()), dataset()
    workers = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(data, 6, sampler=DistributedSampler(data), **workers)
    optimizer = sgd(model)
    for _ in range(2):
        train(model, optimizer, loader)


@faulty
def seeded_before_each_epoch():
    model = DDP(net())
    optimizer, loader = sgd(model), DataLoader(dataset(rank(), per_rank=8), 6, shuffle=True)
    for _ in range(2):
        torch.manual_seed(1)
        train(model, optimizer, loader)


def spoil(model, step, loss_of):
    """Rank 1 has another loss at this step."""
    losses = iter([loss_of if (rank(), index) == (1, step) else square for index in range(step + 5)])
    optimizer = sgd(model)
    train(model, optimizer, batches(count=step + 5), lambda output: next(losses)(output))
    return optimizer  # so that a GPU's last values can still be checked against its parameters


@faulty
def nan_input():
    model, data = DDP(net()), batches(count=10)
    if rank() == 1:  # which puts its count of steps ahead
        train(own := net(), sgd(own), data[:3])
    data[5][2, 1] *= NAN if rank() == 1 else 1
    train(model, optimizer := sgd(model), data)
    return optimizer


@faulty
def nan_loss():
    return spoil(fsdp2(net()), 3, lambda output: square(output) * NAN)


@faulty
def nan_gradient():
    """Its loss is finite. It comes so late that only gradients are noted on a GPU."""
    return spoil(DDP(net()), 90, lambda output: square(output) + (output * 0).sqrt().sum())


@faulty
def refused_gradient():
    """All ranks raise before the step, so no parameter is harmed."""
    model = DDP(net())
    data = [batch * (NAN if (rank(), step) == (1, 4) else 1) for step, batch in enumerate(batches())]
    train(model, sgd(model), data, square, lambda: nn.utils.clip_grad_norm_(model.parameters(), 1, 2, True))


def main(names):
    warnings.simplefilter("ignore")
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():  # NCCL lets hosts share a card
            os.environ.update(NCCL_HOSTID=f"rank-{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group(os.environ.get("BACKEND", "gloo"))
    scenes = HEALTHY | FAULTY | {"healthy": lambda: [scene() for scene in HEALTHY.values()]}
    kept = [scenes[name]() for name in names]
    dist.barrier()
    dist.destroy_process_group()
    return kept


if __name__ == "__main__":
    KEPT = main(sys.argv[1:])
