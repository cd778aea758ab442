"""Trains on data from child processes, and signals its own process group in step 10."""

import concurrent.futures
import multiprocessing
import os
import signal
import subprocess
import sys
import time

DOWN = "import sys, time\nfor i in range(40): print(i, flush=True); time.sleep(float(sys.argv[1]))"


def slowly(x):
    time.sleep(0.3 if x >= 10 else 0)
    return x


def pipe(epoch):
    with subprocess.Popen([sys.executable, "-c", DOWN, "0.1"], stdout=subprocess.PIPE) as child:
        yield from map(int, child.stdout)


def executor(epoch):
    context = multiprocessing.get_context("fork")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        yield from pool.map(slowly, range(40))


def pool(epoch):
    with multiprocessing.get_context("fork").Pool(1) as workers:
        yield from workers.imap(slowly, range(40))


def grain_workers(epoch, function=slowly, workers=1):
    import grain

    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    data = grain.MapDataset.range(40).map(function).to_iter_dataset(options)
    return data.mp_prefetch(grain.MultiprocessingOptions(workers, per_worker_buffer_size=1))


def forked_child_ends():
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(30,))
    child.start()
    child.terminate()
    child.join(10)
    child.kill()
    return child.exitcode == -signal.SIGTERM


def main(directory, kind):
    from tests.run.helpers import at, total

    assert os.getpgid(0) == os.getpid(), "The test must make a process group for this worker."

    def preempt(run):
        assert forked_child_ends()
        os.killpg(os.getpid(), signal.SIGTERM)

    total(directory, globals()[kind], at(10, preempt), epochs=1)


if __name__ == "__main__":
    main(*sys.argv[1:])
