"""Prints what insight must not change, so that the output can be held against that of --no-insight.

DEVICE=cuda adds a captured step, and fails if a step waits for the GPU. BACKEND names the group's.
"""

import copy
import gc
import io
import logging
import pickle
import sys
import traceback
import warnings
import weakref
import zlib

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode
from training_program import DDP, DEVICE, batches, dataset, main, net, rank, sgd, square, train
from training_program import HEALTHY as SCENES

BACKEND = "inductor" if DEVICE == "cuda" else "aot_eager"


class Plain(torch.optim.Optimizer):
    """torch's own break the graph."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter -= 0.01 * parameter.grad


def say(*words):
    if rank() == 0:
        print(*words)


def bits(*tensors):
    return zlib.crc32(repr([one.tolist() for one in tensors]).encode())


def results():
    model = DDP(net(dropout=0.5))
    train(model, torch.optim.Adam(model.parameters()), DataLoader(dataset(rank()), 4, shuffle=True))
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if DEVICE == "cuda" else [])]
    say("bits", bits(*model.parameters(), *states), dist.group.WORLD._get_sequence_number_for_group())
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        torch.save(model.module, saved := io.BytesIO())
        sizes = len(saved.getvalue()), len(pickle.dumps(copy.deepcopy(model).state_dict())) > 0
        if hasattr(torch.jit, "script"):  # torch 2.16 lacks it
            torch.jit.script(model.module)
    say("copies", sizes, len(vars(model)), [str(one.message) for one in warned])
    with FlopCounterMode(display=False) as flops:
        train(model, sgd(model), batches())
    say("flops", flops.get_total_flops())


def lives():
    gc.disable()
    model, loader = net(), DataLoader(dataset(rank()), 6)
    optimizer, batch = sgd(model), next(iter(loader))[0].to(DEVICE)
    for _ in range(3):
        (loss := square(model(batch))).backward()
        optimizer.step()
    alive = [
        weakref.ref(one) for one in (model, model[0].bias, optimizer, loader, loader.dataset, batch, loss)
    ]
    del model, optimizer, loader, batch, loss
    say("alive", [one() is not None for one in alive])
    gc.enable()


def tracebacks():
    for mistake in (lambda: next(iter(DataLoader([None]))), lambda: net()(batches()[0]).backward()):
        try:
            mistake()
        except Exception as error:
            say("frames", [frame.name for frame in traceback.extract_tb(error.__traceback__)])


def compiled():
    def counted(name, model, step):
        torch._dynamo.reset()
        counters.clear()
        for batch in batches(count=80):  # so many that insight looks away, and back
            step(batch)
        breaks = sum(counters["graph_break"].values())
        say(name, bits(*model.parameters()), breaks, dict(counters["frames"]), dict(counters["stats"]))

    def eagerly(model):
        optimizer = sgd(model)
        return lambda batch: train(model, optimizer, [batch])

    def whole(batch):
        square(model(batch)).backward()
        optimizer.step()

    def fast(function, **options):
        return torch.compile(function, backend=BACKEND, **options)

    counted("model", model := net(), eagerly(fast(model, fullgraph=True)))
    counted("inside", model := net(), eagerly(DDP(fast(model, fullgraph=True))))
    counted("outside", model := net(), eagerly(fast(DDP(model))))
    optimizer = sgd(model := DDP(net()))
    counted("whole", model, fast(whole))
    optimizer = sgd(model := net())
    step = fast(optimizer.step)
    counted("step", model, lambda batch: (square(model(batch)).backward(), step()))
    optimizer = Plain((model := net()).parameters(), {})
    step = fast(lambda: optimizer.step(), fullgraph=True)
    counted("whole step", model, lambda batch: (square(model(batch)).backward(), step()))
    if DEVICE == "cuda":
        counted("graphs", model := net(), eagerly(fast(model, mode="reduce-overhead")))


def without_waiting():
    """The last part has an overflow, so the parameters are looked at too."""
    model, data, scaler = DDP(net()), batches(count=600), torch.amp.GradScaler(init_scale=2.0**24)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    train(model, optimizer, data[:2])  # DDP itself waits while it rebuilds its buckets
    plain = net()
    torch.cuda.set_sync_debug_mode("error")
    train(plain, sgd(plain), data[:10])
    train(model, optimizer, data)
    for batch in data[:50]:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = square(model(batch))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.cuda.set_sync_debug_mode("default")
    say("no wait", bits(*model.parameters()), scaler.get_scale())


def captured():
    model, data, stream, graph = net(), batches(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    optimizer, batch = sgd(model), data[0].clone()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        train(model, optimizer, data[:3])
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        train(model, optimizer, [batch])
    for one in data:
        batch.copy_(one)
        graph.replay()
    train(model, optimizer, data)
    say("captured", bits(*model.parameters()))


def checks_still_run():
    """A check that raises ends in silence, as one would that waited for the GPU."""
    if "rankrun._observers.insight.training.trainee" in sys.modules:
        (trainee,) = (one for one in gc.get_objects() if type(one).__name__ == "Trainee")
        assert len(trainee._checks) == 4, trainee._checks


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    on_gpu = [without_waiting, captured] if DEVICE == "cuda" else []
    parts = [results, lives, tracebacks, compiled, *on_gpu, checks_still_run]
    SCENES.update({part.__name__: part for part in parts})
    main([part.__name__ for part in parts])
