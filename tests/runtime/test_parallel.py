import pytest

from sightword.runtime.parallel import BoundedCache, ordered_map

FORK_SCRIPT = """
import os, signal, sys
if not os.fork():
    signal.alarm(60)
    sys.exit(0 if child() else 1)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("child", ["True", "predict() == expected"])
def test_fork_after_deep_inference_child_works_and_exits(run_python, backbone, child):
    setup_script = f"""
import cv2, numpy, sightword
images = numpy.random.default_rng(0).integers(0, 255, (3, 900, 900, 3), "uint8")
model = sightword.train({{"a": [images[0]], "b": [images[1]]}})
predict = lambda: model.with_private_cache().name(images[2]).similarity
expected = predict()
child = lambda: {child}
"""
    assert run_python(setup_script + FORK_SCRIPT) == ["0"]


@pytest.mark.slow
def test_fork_safe_lock_held_by_other_thread_is_free_in_child(run_python):
    setup_script = """
import threading
from sightword.runtime.parallel import ForkSafeLock
lock = ForkSafeLock()
(holder := threading.Thread(target=lock.__enter__)).start()
holder.join()
def child():
    with lock:
        return True
"""
    assert run_python(setup_script + FORK_SCRIPT) == ["0"]


@pytest.mark.slow
def test_fork_during_decoding_child_reads_image(run_python):
    setup_script = """
import threading, numpy
from sightword.images import Picture
image, entered = Picture(numpy.zeros((4, 4, 3), "uint8")), threading.Event()
image._decode = lambda factor: entered.set() or threading.Event().wait()
threading.Thread(target=image.pixels, daemon=True).start()
entered.wait()
del image._decode
child = lambda: image.pixels().shape == (4, 4, 3)
"""
    assert run_python(setup_script + FORK_SCRIPT) == ["0"]


def test_ordered_map_long_input_keeps_order_and_bounds_read_ahead():
    items = iter(range(100))
    results = ordered_map(lambda item: 2 * item, items, worker_count=2)
    assert [next(results) for _ in range(3)] == [0, 2, 4]
    results.close()
    assert next(items) == 3 + 6  # three buffered items for each worker


def test_bounded_cache_over_limit_evicts_least_recently_used():
    cache, computed_keys = BoundedCache(1, len), []
    for key in "abacab":
        cache.get_or_compute(key, lambda key=key: computed_keys.append(key) or bytes(400_000))
    assert computed_keys == list("abcb")
