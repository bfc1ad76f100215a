"""tqdm's progress bar, without its effects on the rest of the process."""

from tqdm.std import TqdmDefaultWriteLock, tqdm


class Bar(tqdm):
    """A subclass, so that these settings do not reach the caller's bars."""

    monitor_interval = 0  # that thread would outlive the bar


# tqdm's default adds a lock between processes, which needs /dev/shm and fixes multiprocessing's start method.
Bar.set_lock(TqdmDefaultWriteLock.th_lock)
