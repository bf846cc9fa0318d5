"""The compiled loop on several threads."""

import ctypes
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from jupyter_rnnprof.speedup import library
from tests.speedup.batches import assert_same, initial_states, on_threads, ragged, results_and_gradients, twins

# Between them and the thread counts, these are divided by direction, by rows, by hidden units, and by all three.
SHAPES = {
    "many rows": (20, 40, [30, 7, 19, 1, 26] * 5, False),
    "one wide row": (70, 250, [20], False),
    "one input": (1, 260, [14, 3], False),
    "both directions": (40, 130, [40, 33, 25, 38] * 2 + [2], True),
}


def case(shape, kind=nn.LSTM):
    inputs, hidden, lengths, bidirectional = SHAPES[shape]
    stock, fast = twins(kind, inputs, hidden, bidirectional=bidirectional)
    arguments = ragged(inputs, lengths), initial_states(stock, len(lengths))
    return lambda: results_and_gradients(fast, *arguments), results_and_gradients(stock, *arguments)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("shape", SHAPES)
def test_any_number_of_threads_gives_the_stock_results_and_repeats_them_exactly(kind, shape):
    run, expected = case(shape, kind)
    outputs = []
    for threads in (1, 2, 3, 4, 8):
        with on_threads(threads):
            first, second = run(), run()
        assert_same(first, expected)
        assert all(map(torch.equal, first, second))
        outputs.append(first[0])
    assert all(torch.equal(output, outputs[0]) for output in outputs)


@pytest.fixture
def without_openmp():
    library.LOADED.use_openmp(None, None, None)
    yield
    library.LOADED.join_openmp()


@pytest.mark.parametrize("shape", SHAPES)
def test_its_own_threads_give_the_same_bits_as_torchs(shape, request):
    run, _ = case(shape)
    with on_threads(4):
        expected = run()
        request.getfixturevalue("without_openmp")
        assert all(map(torch.equal, run(), expected))


def test_one_thread_does_the_work_if_openmp_gives_too_few():
    runtime, (run, expected) = ctypes.CDLL(torch._C.__file__), case("one wide row")
    if not hasattr(runtime, "omp_set_max_active_levels"):
        pytest.skip("this build of PyTorch has no OpenMP")
    levels = runtime.omp_get_max_active_levels()
    with on_threads(2), pytest.MonkeyPatch.context() as patch:
        runtime.omp_set_max_active_levels(0)
        answers, real = [], library.LOADED.run
        patch.setattr(library.LOADED, "run", lambda call: answers.append(real(call)) or answers[-1])
        try:
            found = run()
        finally:
            runtime.omp_set_max_active_levels(levels)
    assert answers == [False, True] * 2
    assert_same(found, expected)


def test_python_threads_can_share_a_layer():
    run, _ = case("both directions")
    with on_threads(2), ThreadPoolExecutor(3) as pool:
        expected = run()
        for found in [pool.submit(run) for _ in range(6)]:
            assert all(map(torch.equal, found.result(), expected))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("child_threads", [1, 2], ids=["as a DataLoader's worker", "in a new thread"])
def test_a_forked_child_can_run_it_after_its_parent_has(child_threads):
    layer, packed = twins(nn.LSTM, 70, 250)[1].requires_grad_(False), ragged(70, [20], requires_grad=False)

    def check():
        torch.set_num_threads(child_threads)
        assert torch.equal(layer(packed)[0].data, expected)

    with on_threads(2):
        expected = layer(packed)[0].data
        in_child = check if child_threads == 1 else lambda: ThreadPoolExecutor(1).submit(check).result()
        child = multiprocessing.get_context("fork").Process(target=in_child)
        child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
