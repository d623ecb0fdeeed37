"""Graphs in a process that runs for long: it frees memory, forks and can be interrupted."""

import torch
from torch import nn
from torch.export import Dim

import opbridge
from support import allocated_bytes, run_python


def test_an_arena_goes_with_its_graph():
    def function(x):
        return (x * 2).cumsum(0).sum()

    x = torch.ones(1 << 20)
    kept, dropped = (opbridge.compile(function, x, [{0: Dim.AUTO(min=2)}]) for _ in range(2))
    dropped(x)
    with_arena = allocated_bytes(lambda: kept(x))
    del dropped
    assert allocated_bytes(lambda: kept(x)) >= with_arena + x.nbytes


def test_loading_a_permuted_weight_makes_one_copy(tmp_path):
    model = nn.Conv2d(128, 128, 3).half().to(memory_format=torch.channels_last)
    opbridge.compile(model, torch.ones(1, 128, 3, 3).half()).save(tmp_path / "net.opb")
    loaded = []
    taken = allocated_bytes(lambda: loaded.append(opbridge.load_graph(tmp_path / "net.opb")))
    assert taken < 2.1 * model.weight.nbytes
    torch.testing.assert_close(loaded[0].weight, model.weight, check_stride=True)


def test_forks_and_interrupts():
    code = """
        import os, signal, threading, torch, opbridge
        torch.set_num_threads(1)
        shapes = [{0: torch.export.Dim.AUTO(min=2)}]
        net = opbridge.compile(lambda x: (x + 1).cumsum(0), torch.ones(5), shapes)
        inputs, done = [torch.ones(2 + n) for n in range(99)], threading.Event()

        def serve():
            while not done.is_set():
                list(map(net, inputs))

        threads = [threading.Thread(target=serve, daemon=True) for _ in range(3)]
        for thread in threads:
            thread.start()
        for _ in range(20):
            if (child := os.fork()) == 0:
                signal.alarm(120)
                os._exit(net(inputs[0]).tolist() != [2, 4])
            assert os.waitpid(child, 0)[1] == 0
        done.set()

        # The last step would fail, so only a run that stops before it raises the interrupt alone.
        def long(a, index):
            for _ in range(150):
                a = (a @ a).tanh()
            return a[index]

        a = torch.rand(500, 500)
        net = opbridge.compile(long, (a, torch.tensor([0])))
        signal.signal(signal.SIGVTALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.005)
            net(a, torch.tensor([999]))
        except KeyboardInterrupt as interrupt:
            assert interrupt.__context__ is None
        else:
            raise AssertionError
        torch.testing.assert_close(net(a, torch.tensor([1])), torch.ones(1, 500))
    """
    run_python(code)
