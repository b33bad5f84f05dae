"""The process-wide limit on BLAS threads."""

from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import threadpool_info

from sightword.runtime.parallel import single_threaded_blas


def test_single_threaded_blas_overlapping_threads_hold_and_restore_limits():
    def get_blas_thread_counts():
        return {info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"}

    before, first, second = get_blas_thread_counts(), single_threaded_blas(), single_threaded_blas()
    with ThreadPoolExecutor(1) as other:
        other.submit(first.__enter__).result()
        second.__enter__()
        other.submit(first.__exit__, None, None, None).result()
        assert get_blas_thread_counts() == {1}
        second.__exit__(None, None, None)
        assert get_blas_thread_counts() == before
